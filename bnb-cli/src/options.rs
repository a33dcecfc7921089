//! Flags that several commands share.

use std::num::NonZeroUsize;

use anyhow::Result;
use bnb::{BlockSize, Config4bit, Device, DeviceOptions, Precision, QuantType, Quantization};

/// The flags that every command takes.
#[derive(clap::Args)]
#[command(next_help_heading = "Options for every command")]
pub struct Shared {
    /// Where to compute: auto, cpu, or a GPU such as cuda:1 [default: $BNB_DEVICE, or auto]
    #[arg(long, global = true)]
    device: Option<String>,
    /// CPU threads [default: one per core]
    #[arg(long, global = true, value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// The arithmetic of matrix products
    #[arg(long, global = true, value_enum, default_value = "fast")]
    precision: PrecisionName,
    /// Print one JSON object on standard output
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum PrecisionName {
    /// f32 throughout
    Strict,
    /// 16-bit integers or matrix units
    Fast,
}

impl Shared {
    /// Opens the device that `--device` and `--threads` describe.
    pub fn device(&self) -> Result<Device> {
        self.open(self.device.as_deref())
    }

    /// Whether `--device` picks one device itself.
    pub fn names_a_device(&self) -> bool {
        self.device.as_ref().is_some_and(|choice| !choice.eq_ignore_ascii_case("auto"))
    }

    /// Opens `choice`, or the default device, with the threads of `--threads`.
    pub fn open(&self, choice: Option<&str>) -> Result<Device> {
        let mut options = DeviceOptions::new();
        if let Some(choice) = choice {
            options = options.with_choice(choice);
        }
        if let Some(threads) = self.threads {
            options = options.with_threads(threads.get());
        }
        Ok(Device::open(&options)?)
    }

    pub fn precision(&self) -> Precision {
        match self.precision {
            PrecisionName::Strict => Precision::Strict,
            PrecisionName::Fast => Precision::Fast,
        }
    }
}

/// The value of `--quant`.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum QuantName {
    /// 4-bit NormalFloat
    Nf4,
    /// 4-bit floating point
    Fp4,
}

impl QuantName {
    pub fn quantization(self, block_size: BlockSize, double_quant: bool) -> Quantization {
        let config = Config4bit::new(match self {
            Self::Nf4 => QuantType::Nf4,
            Self::Fp4 => QuantType::Fp4,
        });
        Quantization::FourBit(config.with_block_size(block_size).with_double_quant(double_quant))
    }
}

/// Options that contradict each other in a way that clap cannot express.
#[derive(Debug)]
pub struct WrongUsage(pub &'static str);

impl std::fmt::Display for WrongUsage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.0)
    }
}
