//! Macros that declare an item and also describe it, so that none escapes the header test.

#[derive(Debug)]
pub struct Struct {
    pub name: &'static str,
    pub size: usize,
    pub align: usize,
    pub fields: &'static [Field],
}

#[derive(Debug)]
pub struct Field {
    pub name: &'static str,
    pub ty: &'static str,
    pub offset: usize,
}

#[derive(Debug)]
pub struct Function {
    pub name: &'static str,
    pub parameters: &'static [&'static str],
}

macro_rules! handles {
    ($($name:ident),* $(,)?) => {$(
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[repr(transparent)]
        pub struct $name(pub *mut c_void);

        // SAFETY: a handle only names an object, and every call that takes one is unsafe.
        unsafe impl Send for $name {}
        // SAFETY: as above.
        unsafe impl Sync for $name {}
    )*};
}

macro_rules! constants {
    ($($name:ident = $value:expr;)*) => {
        $(pub const $name: u32 = $value;)*

        #[doc(hidden)]
        pub const CONSTANTS: &[(&str, u32)] = &[$((stringify!($name), $name)),*];
    };
}

/// A struct's default is zero, apart from its `stype`.
macro_rules! structs {
    ($($name:ident $(= $stype:ident)? { $($field:ident: $ty:ty),* $(,)? })*) => {
        $(
            #[derive(Clone, Copy, Debug)]
            #[repr(C)]
            pub struct $name { $(pub $field: $ty),* }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: the fields are integers and raw pointers.
                    let zero = unsafe { std::mem::zeroed() };
                    $(let zero = Self { stype: $stype, ..zero };)?
                    zero
                }
            }
        )*

        #[doc(hidden)]
        pub const STRUCTS: &[crate::Struct] = &[$(crate::Struct {
            name: stringify!($name),
            size: size_of::<$name>(),
            align: align_of::<$name>(),
            fields: &[$(crate::Field {
                name: stringify!($field),
                ty: stringify!($ty),
                offset: std::mem::offset_of!($name, $field),
            }),*],
        }),*];
    };
}

macro_rules! functions {
    ($($name:ident($($parameter:ident: $ty:ty),* $(,)?);)*) => {
        /// The loader's functions. Each returns a `ze_result_t`.
        #[derive(Debug)]
        pub struct Api {
            $(pub $name: unsafe extern "C" fn($($parameter: $ty),*) -> u32,)*
        }

        impl Api {
            /// Opens `file`, which then stays loaded.
            ///
            /// # Safety
            /// Its initializers run, and any of these functions that it has must be Level Zero's.
            pub unsafe fn load(file: &str) -> Result<Self, crate::LoadError> {
                // SAFETY: the caller vouches for the library.
                let library = unsafe { libloading::Library::new(file) }.map_err(|error| {
                    let cause = std::error::Error::source(&error).unwrap_or(&error);
                    crate::LoadError::Library(cause.to_string())
                })?;
                let api = Self {$(
                    // SAFETY: the field's type is the header's.
                    $name: *unsafe { library.get(stringify!($name).as_bytes()) }
                        .map_err(|_| crate::LoadError::Symbol(stringify!($name)))?,
                )*};
                std::mem::forget(library);
                Ok(api)
            }
        }

        #[doc(hidden)]
        pub const FUNCTIONS: &[crate::Function] = &[$(crate::Function {
            name: stringify!($name),
            parameters: &[$(stringify!($ty)),*],
        }),*];
    };
}
