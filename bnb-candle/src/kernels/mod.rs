//! The decoder's arithmetic on the host, between its matrix products.
//!
//! Each kernel is written once over `pulp::Simd` and compiled for every instruction set.

/// Declares `fn name(arch: Arch, ..)`, whose body runs with `arch`'s instructions as `simd: S`.
macro_rules! vectorized {
    (
        $(#[$attribute:meta])*
        $visibility:vis fn $name:ident<$life:lifetime, $S:ident>(
            $simd:pat, $($argument:ident: $type:ty),* $(,)?
        ) $(-> $output:ty)? $body:block
    ) => {
        $(#[$attribute])*
        $visibility fn $name<$life>(arch: pulp::Arch, $($argument: $type),*) $(-> $output)? {
            struct Call<$life> {
                $($argument: $type),*
            }
            impl<$life> pulp::WithSimd for Call<$life> {
                type Output = vectorized!(@output $($output)?);

                #[inline(always)]
                fn with_simd<$S: pulp::Simd>(self, $simd: $S) -> Self::Output {
                    let Self { $($argument),* } = self;
                    $body
                }
            }
            arch.dispatch(Call { $($argument),* })
        }
    };
    (@output) => { () };
    (@output $output:ty) => { $output };
}

mod buffer;
pub mod dots;
pub mod gradient;
mod host;
pub mod matmul;
pub mod vector;

pub use buffer::{Buffer, LINE};
pub use host::Host;

/// Every instruction set that this CPU runs.
#[cfg(test)]
pub fn instruction_sets() -> Vec<pulp::Arch> {
    let mut sets = vec![pulp::Arch::Scalar, pulp::Arch::new()];
    sets.extend(host::avx2());
    sets
}
