//! The optimizer behind candle's trait.

use bnb::optim::{Extras, Group, SavedState};
use bnb_candle::Optimizer;
use candle_core::{DType, Device, Tensor, Var};
use candle_nn::Optimizer as _;

fn group(name: &str) -> Group {
    name.parse().unwrap()
}

fn variable(dtype: DType) -> Var {
    let values = Tensor::from_iter((0..5000).map(|i| (i as f32).sin()), &Device::Cpu).unwrap();
    Var::from_tensor(&values.reshape((50, 100)).unwrap().to_dtype(dtype).unwrap()).unwrap()
}

fn values(tensor: &Tensor) -> Vec<f32> {
    tensor.flatten_all().unwrap().to_dtype(DType::F32).unwrap().to_vec1().unwrap()
}

fn train(optimizer: &mut impl candle_nn::Optimizer, variable: &Var, steps: usize) {
    for _ in 0..steps {
        optimizer.backward_step(&variable.t().unwrap().sqr().unwrap().sum_all().unwrap()).unwrap();
    }
}

#[test]
fn adamw_matches_candles_and_updates_in_place() {
    let (ours, theirs, unused) = (variable(DType::F32), variable(DType::F32), variable(DType::F32));
    let held_by_a_model = ours.as_tensor().clone();
    let mut optimizer = Optimizer::from_slice(&[&ours, &unused], group("adamw")).unwrap();
    optimizer.set_learning_rate(0.01);
    assert_eq!(optimizer.learning_rate(), 0.01);
    train(&mut optimizer, &ours, 5);
    train(&mut candle_nn::AdamW::new_lr(vec![theirs.clone()], 0.01).unwrap(), &theirs, 5);
    for (ours, theirs) in values(&held_by_a_model).into_iter().zip(values(&theirs)) {
        assert!((ours - theirs).abs() < 2e-6, "{ours}, not {theirs}");
    }
    assert_eq!(values(&unused), values(&variable(DType::F32)));
    assert_eq!((optimizer.inner().steps("0"), optimizer.inner().steps("1")), (Some(5), Some(0)));
}

#[test]
fn every_type_resumes_exactly() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("state.safetensors");
    let group = group("ademamix8bit").with_stochastic_rounding(1);
    let new = |variable: &Var| Optimizer::from_slice(&[variable], group).unwrap();
    for dtype in [DType::F32, DType::F16, DType::BF16] {
        let (unbroken, resumed) = (variable(dtype), variable(dtype));
        train(&mut new(&unbroken), &unbroken, 10);
        let (mut before, mut after) = (new(&resumed), new(&resumed));
        train(&mut before, &resumed, 5);
        before.save(&path, &Extras::new()).unwrap();
        after.load(&SavedState::open(&path).unwrap()).unwrap();
        train(&mut after, &resumed, 5);
        assert!(values(&resumed) == values(&unbroken), "{dtype:?}");
        assert!(values(&resumed) != values(&variable(dtype)), "{dtype:?}");
    }
}

#[test]
fn groups_have_their_own_rates_and_gradients_any_layout() {
    let [a, b] = [(); 2].map(|()| Var::zeros((2, 2), DType::F32, &Device::Cpu).unwrap());
    let mut optimizer = Optimizer::on_device(&bnb::Device::cpu());
    let sgd = group("sgd").with_learning_rate(1.0);
    optimizer.add_group([("a".to_owned(), a.clone())], sgd).unwrap();
    let second = optimizer.add_group([("b".to_owned(), b.clone())], sgd).unwrap();
    optimizer.set_config(second, sgd.config.with_learning_rate(0.5)).unwrap();

    let mut gradients = a.sum_all().unwrap().backward().unwrap();
    let rows = Tensor::new(&[[9f32, 9.0], [1.0, 2.0], [3.0, 4.0]], &Device::Cpu).unwrap();
    let offset = rows.narrow(0, 1, 2).unwrap();
    gradients.insert(&a, offset.t().unwrap());
    gradients.insert(&b, offset);
    optimizer.step(&gradients).unwrap();
    assert_eq!(values(&a), [-1.0, -3.0, -2.0, -4.0]);
    assert_eq!(values(&b), [-0.5, -1.0, -1.5, -2.0]);
}

#[test]
fn doubles_repeated_variables_and_bad_rates_are_refused() {
    let refusal = |variables: &[&Var]| {
        Optimizer::from_slice(variables, group("adam")).unwrap_err().to_string()
    };
    let weight = variable(DType::F32);
    assert!(refusal(&[&variable(DType::F64)]).contains("F64"));
    assert!(refusal(&[&weight, &weight]).contains("twice"));

    let mut optimizer = Optimizer::from_slice(&[&weight], group("adam")).unwrap();
    optimizer.set_learning_rate(-1.0);
    let error = optimizer.backward_step(&weight.sum_all().unwrap()).unwrap_err();
    assert!(error.to_string().contains("learning rate"), "{error}");
    optimizer.set_learning_rate(0.1);
    train(&mut optimizer, &weight, 1);
}
