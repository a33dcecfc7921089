//! Compiles the kernels with hiprtc as `bnb-rocm` does, and writes the code object, the source and
//! the options into a folder.

use std::path::Path;
use std::{env, fs};

use anyhow::{Result, bail};
use bnb_rocm::compile::{compile, options, source};

fn main() -> Result<()> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let [architecture, folder] = &arguments[..] else {
        bail!("usage: rocm-compile ARCHITECTURE FOLDER");
    };
    let file = |suffix| Path::new(folder).join(format!("{architecture}.{suffix}"));
    fs::write(file("hip"), source())?;
    fs::write(file("options"), options(architecture).join("\n"))?;
    Ok(fs::write(file("hiprtc"), compile(&source(), architecture, None)?)?)
}
