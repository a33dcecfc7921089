use bnb::{Config4bit, ConfigInt8, QuantType};
use bnb_candle::Embedding;
use candle_core::{DType, Device, Module, Result, Tensor};

use crate::linear::wave;
use crate::support::error;

#[test]
fn indices_of_any_type_and_layout_give_their_rows_in_the_tables_type() -> Result<()> {
    let (device, nf4) = (bnb::Device::cpu(), Config4bit::new(QuantType::Nf4));
    let indices = Tensor::new(&[[9u32, 0, 3], [3, 1, 2]], &Device::Cpu)?.t()?;
    for dtype in [DType::F32, DType::F16, DType::BF16] {
        let table = wave((10, 33))?.to_dtype(dtype)?;
        let expected = table.index_select(&indices.flatten_all()?, 0)?.reshape((3, 2, 33))?;
        for (layer, bound) in [
            (Embedding::quantize_4bit(&device, &table, nf4)?, 0.15),
            (Embedding::quantize_int8(&device, &table, ConfigInt8::default())?, 0.01),
        ] {
            for index_type in [DType::U8, DType::U32, DType::I64] {
                let output = layer.forward(&indices.to_dtype(index_type)?)?;
                assert_eq!(output.dtype(), dtype);
                assert!(error(&output, &expected) < bound);
            }
        }
    }
    Ok(())
}

#[test]
fn wrong_indices_are_errors() -> Result<()> {
    let layer = Embedding::quantize_int8(&bnb::Device::cpu(), &wave((4, 8))?, Default::default())?;
    for index in [4i64, -1, 1 << 32] {
        let message = layer.forward(&Tensor::new(index, &Device::Cpu)?).unwrap_err().to_string();
        assert!(message.contains(&index.to_string()), "{message}");
    }
    assert!(layer.forward(&wave(2)?).unwrap_err().to_string().contains("integer indices"));
    Ok(())
}
