//! The engine against transformers, on the CPU and under the CUDA stand-in.

mod calibrate;
mod constraints;
#[cfg(target_os = "linux")]
mod cuda;
mod experts;
mod families;
mod guessing;
mod layout;
mod loading;
mod oracle;
mod published;
mod recent;
mod recurrent;
mod scheduler;
mod sequences;
mod shortcuts;
mod support;
mod training;
