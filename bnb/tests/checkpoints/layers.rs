//! Linear layers and embeddings over every format.

use bnb::{
    Config4bit, ConfigInt8, Device, Embedding, Linear, Precision, QuantType, Quantization,
    Tensor4bit, TensorInt8, Weight, bf16,
};

use crate::support::{relative_error, wave};

fn int8(threshold: f32) -> Quantization {
    Quantization::Int8(ConfigInt8::default().with_threshold(threshold).unwrap())
}

fn formats() -> [Quantization; 3] {
    let nested = Config4bit::new(QuantType::Fp4).with_double_quant(true);
    [
        Quantization::FourBit(Config4bit::new(QuantType::Nf4)),
        Quantization::FourBit(nested),
        int8(6.0),
    ]
}

fn weight(values: &[f32], width: usize, format: Quantization) -> Weight {
    Weight::quantize(&Device::cpu(), values, &[values.len() / width, width], format).unwrap()
}

fn forward(weight: &Weight, input: &[f32]) -> Vec<f32> {
    Linear::new(weight.clone(), None).unwrap().forward(input).unwrap()
}

#[test]
fn int8_keeps_values_that_f16_cannot_hold() {
    for (w, x) in [(1.0, 99_840.0), (1.0, 1e-8), (1e5, 1.0), (1e-8, 1.0)] {
        let output = forward(&weight(&[w; 64], 64, int8(0.0)), &[x; 64]);
        assert!(relative_error(&output, &[64.0 * w * x]) < 1e-6, "{w} x {x}");
    }
    let layer = Linear::new(weight(&[1.0; 64], 64, int8(0.0)), None).unwrap();
    let output = layer.forward(&[bf16::from_f32(99_840.0); 64]).unwrap();
    assert_eq!(output[0].to_f32(), 6_389_760.0);
}

#[test]
fn long_int8_rows_are_summed_exactly_or_refused() {
    // The running sum passes 2^24, and then returns to a single product.
    let signs: Vec<f32> = (0..16_385).map(|i| if i <= 8192 { 1.0 } else { -1.0 }).collect();
    let output = forward(&weight(&signs, signs.len(), int8(0.0)), &vec![1.0; signs.len()]);
    assert!(relative_error(&output, &[1.0]) < 1e-6);

    let ones = vec![1.0f32; 133_145];
    let layer = Linear::new(weight(&ones, ones.len(), int8(0.0)), None).unwrap();
    assert!(layer.forward(&ones).unwrap_err().to_string().contains("overflow"));
}

#[test]
fn the_threshold_keeps_an_outlier_from_hiding_its_neighbours() {
    let output = |threshold| forward(&weight(&[0.0, 1.0], 2, int8(threshold)), &[1000.0, 1.0])[0];
    assert!((output(6.0) - 1.0).abs() < 1e-6);
    assert_eq!([output(0.0), output(2000.0)], [0.0; 2]);
    for bad in [-1.0, f32::NAN, f32::INFINITY] {
        assert!(ConfigInt8::default().with_threshold(bad).is_err());
    }
}

#[test]
fn stacking_int8_changes_no_output_and_mixes_no_thresholds() {
    let (values, input) = (wave(5 * 70), wave(400).split_off(330));
    let parts = [weight(&values[..140], 70, int8(3.0)), weight(&values[140..], 70, int8(3.0))];
    let stacked = Weight::stack(&parts).unwrap().unwrap();
    assert_eq!(forward(&stacked, &input), parts.map(|part| forward(&part, &input)).concat());
    assert!(Weight::stack(&[stacked, weight(&values, 70, int8(6.0))]).unwrap().is_none());
}

#[test]
fn a_layer_that_has_run_loads_from_what_it_saves() {
    let (device, input) = (Device::cpu(), wave(6 * 64));
    for format in formats() {
        let first = weight(&wave(8 * 64), 64, format);
        let expected = forward(&first, &input);
        let second: Weight = match &first {
            Weight::FourBit(t) => {
                Tensor4bit::from_parts(&device, t.to_parts().unwrap()).unwrap().into()
            }
            Weight::Int8(t) => {
                TensorInt8::from_parts(&device, t.to_parts().unwrap(), t.config()).unwrap().into()
            }
            other => panic!("{other:?} is not quantized"),
        };
        assert_eq!(forward(&second, &input), expected);
        let look_up = |table| Embedding::new(table).unwrap().forward::<f32>(&[7, 0]).unwrap();
        assert_eq!(look_up(second), look_up(first));
    }
}

#[test]
fn int8_parts_must_agree_with_their_shape() {
    let (device, config) = (Device::cpu(), ConfigInt8::default());
    assert!(TensorInt8::quantize(&device, &wave(6), &[6], config).is_err());
    let parts = TensorInt8::quantize(&device, &wave(6), &[2, 3], config).unwrap().to_parts();
    let (mut few_scales, mut few_codes) = (parts.clone().unwrap(), parts.unwrap());
    few_scales.scales.pop();
    few_codes.codes.pop();
    for parts in [few_scales, few_codes] {
        assert!(TensorInt8::from_parts(&device, parts, config).is_err());
    }
}

#[test]
fn an_embedding_gives_the_decoded_rows_even_where_blocks_straddle_them() {
    for format in formats() {
        let table = Embedding::new(weight(&wave(9 * 65), 65, format)).unwrap();
        let all = table.weight().dequantize::<f32>().unwrap();
        let expected = [8, 1, 1, 0].map(|row| &all[row * 65..][..65]).concat();
        assert_eq!(table.forward::<f32>(&[8, 1, 1, 0]).unwrap(), expected);
        assert!(table.forward::<f32>(&[]).unwrap().is_empty());
        assert!(table.forward::<f32>(&[9]).unwrap_err().to_string().contains("9 is not below 9"));
    }
}

#[test]
fn autocast_rounds_the_input_and_the_bias_and_leaves_the_layer_alone() {
    let narrow = |values: &[f32]| values.iter().map(|&x| bf16::from_f32(x)).collect::<Vec<_>>();
    let (input, bias) = (wave(6 * 64), wave(8));
    let rounded: Vec<_> = narrow(&bias).into_iter().map(bf16::to_f32).collect();
    for format in formats() {
        let weight = weight(&wave(8 * 64), 64, format);
        let layer = Linear::new(weight.clone(), Some(&bias)).unwrap();
        let (before, mut output) = (layer.forward(&input).unwrap(), [bf16::ZERO; 48]);
        layer.forward_autocast(&input, &mut output, Precision::Fast).unwrap();
        let plain = Linear::new(weight, Some(&rounded)).unwrap();
        assert_eq!(output[..], plain.forward(&narrow(&input)).unwrap());
        assert_eq!(layer.forward(&input).unwrap(), before);
        assert!(layer.forward_autocast(&input, &mut [0f32; 48], Precision::Fast).is_err());
    }
}
