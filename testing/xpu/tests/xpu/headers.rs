//! Every declaration of `level-zero-sys` becomes a C++ assertion about Intel's header.

use std::process::Command;

use level_zero_sys::{CONSTANTS, FUNCTIONS, STRUCTS};

/// The bindings have `u32` for each enumeration.
const PRELUDE: &str = "#include <level_zero/ze_api.h>
#include <cstddef>
#include <type_traits>
template <class T> struct Plain { using Type = T; };
template <class T> requires(std::is_enum_v<T> && sizeof(T) == 4)
struct Plain<T> { using Type = uint32_t; };
template <class R, class... P> struct Plain<R (*)(P...)> {
    using Type = typename Plain<R>::Type (*)(typename Plain<P>::Type...);
};
template <class Theirs, class Ours>
constexpr bool same = std::is_same_v<typename Plain<Theirs>::Type, Ours>;
using u8 = uint8_t; using u32 = uint32_t; using u64 = uint64_t; using usize = size_t;
using c_char = char; using c_void = void;
";

fn in_cpp(rust: &str) -> String {
    if let Some(target) = rust.strip_prefix("*mut ") {
        format!("{}*", in_cpp(target))
    } else if let Some(target) = rust.strip_prefix("*const ") {
        format!("{} const*", in_cpp(target))
    } else if let Some(array) = rust.strip_prefix('[') {
        array.replace("; ", "[")
    } else {
        rust.into()
    }
}

fn claims() -> Vec<String> {
    let mut claims: Vec<String> =
        CONSTANTS.iter().map(|(name, value)| format!("{name} == {value}")).collect();
    for declared in STRUCTS {
        let (name, size, align) = (declared.name, declared.size, declared.align);
        claims.push(format!("sizeof({name}) == {size} && alignof({name}) == {align}"));
        for field in declared.fields {
            let member = field.name.trim_start_matches("r#");
            claims.push(format!("offsetof({name}, {member}) == {}", field.offset));
            claims.push(format!("same<decltype({name}::{member}), {}>", in_cpp(field.ty)));
        }
    }
    for function in FUNCTIONS {
        let parameters: Vec<String> = function.parameters.iter().copied().map(in_cpp).collect();
        let (name, parameters) = (function.name, parameters.join(", "));
        claims.push(format!("same<decltype(&{name}), u32 (*)({parameters})>"));
    }
    claims
}

/// The compiler's complaints.
fn check(claims: &[String]) -> Result<(), String> {
    let assertions: String = claims.iter().map(|it| format!("static_assert({it});\n")).collect();
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, format!("{PRELUDE}{assertions}")).unwrap();
    let mut clang = Command::new("clang++-22");
    clang.args(["-std=c++20", "-fsyntax-only", "-x", "c++"]).arg(file.path());
    let output = clang.output().expect("clang++-22 is missing: run `cargo xtask tools xpu`");
    output.status.success().then_some(()).ok_or(String::from_utf8_lossy(&output.stderr).into())
}

#[test]
fn the_bindings_are_the_headers() {
    check(&claims()).unwrap_or_else(|complaints| panic!("{complaints}"));
}

#[test]
fn a_wrong_signature_is_caught() {
    let complaints = check(&["same<decltype(&zeInit), u32 (*)(u64)>".into()]).unwrap_err();
    assert!(complaints.contains("static assertion failed"), "{complaints}");
}
