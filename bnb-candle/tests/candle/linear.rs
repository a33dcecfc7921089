use bnb::{Config4bit, ConfigInt8, Precision, QuantType};
use bnb_candle::Linear;
use candle_core::{DType, Device, Module, Result, Shape, Tensor, Var};

use crate::support::error;

const INPUTS: usize = 100;
const OUTPUTS: usize = 24;

pub fn wave(shape: impl Into<Shape>) -> Result<Tensor> {
    let shape = shape.into();
    let values = (0..shape.elem_count()).map(|i| ((i * i % 1009) as f32).sin());
    Tensor::from_iter(values, &Device::Cpu)?.reshape(shape)
}

/// A quantized layer, and the same layer in candle's own operations.
fn layers() -> Result<(Linear, impl Fn(&Tensor) -> Result<Tensor>)> {
    let (source, bias) = (wave((INPUTS, OUTPUTS))?.t()?, wave(OUTPUTS)?);
    let config = Config4bit::new(QuantType::Nf4);
    let layer = Linear::quantize_4bit(&bnb::Device::cpu(), &source, Some(&bias), config)?;
    let weight = layer.inner().weight().dequantize::<f32>().unwrap();
    let weight = Tensor::from_vec(weight, (OUTPUTS, INPUTS), &Device::Cpu)?;
    assert!(error(&weight, &source) < 0.15);
    Ok((layer.with_precision(Precision::Strict), move |input: &Tensor| {
        let rows = input.to_dtype(DType::F32)?.unsqueeze(input.rank() - 1)?;
        rows.broadcast_mul(&weight)?.sum(input.rank())?.broadcast_add(&bias)
    }))
}

const BOUNDS: [(DType, f64); 3] = [(DType::F32, 1e-5), (DType::F16, 1e-3), (DType::BF16, 8e-3)];

#[test]
fn any_type_rank_and_layout_gives_the_plain_product() -> Result<()> {
    let (layer, plain) = layers()?;
    for (dtype, bound) in BOUNDS {
        let wave = |dims: &[usize]| wave(dims)?.to_dtype(dtype);
        for input in [
            wave(&[INPUTS])?,
            wave(&[2, 3, 5, INPUTS])?,
            wave(&[INPUTS, 7])?.t()?,
            wave(&[6, INPUTS])?.narrow(0, 2, 3)?,
            wave(&[3, 2, INPUTS])?.narrow(1, 1, 1)?,
            wave(&[INPUTS])?.broadcast_left(4)?,
        ] {
            let output = layer.forward(&input)?;
            assert_eq!(output.dtype(), dtype);
            assert!(error(&output, &plain(&input)?) < bound, "{input:?}");
        }
    }
    assert_eq!(layer.forward(&wave((0, INPUTS))?)?.dims(), [0, OUTPUTS]);
    Ok(())
}

#[test]
fn the_gradient_is_that_of_the_plain_product() -> Result<()> {
    let (layer, plain) = layers()?;
    for (dtype, bound) in BOUNDS {
        let input = Var::from_tensor(&wave((2, INPUTS, 3))?.to_dtype(dtype)?)?;
        let gradient = |output: Tensor| -> Result<Tensor> {
            let loss = output.to_dtype(DType::F32)?.t()?.mul(&wave((2, OUTPUTS, 3))?)?.sum_all()?;
            Ok(loss.backward()?.get(&input).unwrap().clone())
        };
        let actual = gradient(layer.forward(&input.t()?)?)?;
        assert!(error(&actual, &gradient(plain(&input.t()?)?)?) < bound, "{dtype:?}");
    }
    Ok(())
}

#[test]
fn wrong_inputs_are_errors() -> Result<()> {
    let (layer, _) = layers()?;
    let message = |input: Tensor| layer.forward(&input).unwrap_err().to_string();
    assert!(message(wave((INPUTS, 2))?).contains("takes 100 features"));
    assert!(message(wave(())?).contains("takes 100 features"));
    assert!(message(wave(INPUTS)?.to_dtype(DType::F64)?).contains("f32, f16 or bf16"));
    Ok(())
}

#[test]
fn int8_takes_any_rank_and_passes_the_decoded_weights_gradient() -> Result<()> {
    let (device, source) = (bnb::Device::cpu(), wave((OUTPUTS, INPUTS))?);
    let layer = Linear::quantize_int8(&device, &source, None, ConfigInt8::default())?;
    let decoded = layer.inner().weight().dequantize::<f32>().unwrap();
    let decoded = Tensor::from_vec(decoded, source.shape(), &Device::Cpu)?;
    for dims in [&[INPUTS][..], &[2, 3, 5, INPUTS]] {
        // A few values pass the threshold of 6.
        let input = Var::from_tensor(&(wave(dims)? * 6.001)?)?;
        let plain = input.unsqueeze(dims.len() - 1)?.broadcast_mul(&decoded)?.sum(dims.len())?;
        let output = layer.forward(&input)?;
        assert!(error(&output, &plain) < 0.02);
        let gradient = |output: Tensor| -> Result<Tensor> {
            let loss = output.mul(&wave(output.shape())?)?.sum_all()?;
            Ok(loss.backward()?.get(&input).unwrap().clone())
        };
        assert!(error(&gradient(output)?, &gradient(plain)?) < 1e-5);
    }
    Ok(())
}

#[test]
fn autocast_sets_the_outputs_type_and_not_the_gradients() -> Result<()> {
    let (layer, plain) = layers()?;
    let input = Var::from_tensor(&wave((3, INPUTS))?)?;
    let gradient = |output: Tensor| -> Result<Tensor> {
        Ok(output.sum_all()?.backward()?.get(&input).unwrap().clone())
    };
    for &(dtype, bound) in &BOUNDS[1..] {
        let output = layer.clone().with_autocast(dtype)?.forward(&input)?;
        assert_eq!(output.dtype(), dtype);
        assert!(error(&output, &plain(&input)?) < bound);
        let actual = gradient(output)?;
        assert_eq!(actual.dtype(), DType::F32);
        assert!(error(&actual, &gradient(plain(&input)?)?) < bound);
    }
    assert!(layer.with_autocast(DType::F32).is_err());
    Ok(())
}
