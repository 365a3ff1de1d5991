use std::sync::Arc;

use burn::{
    data::{
        dataloader::{DataLoader, DataLoaderBuilder, batcher::Batcher},
        dataset::InMemDataset,
    },
    nn::{BatchNorm, BatchNormConfig, Dropout, DropoutConfig},
    prelude::*,
};
use burn_convoy::{norm::BatchNormPassConfig, weights_hash};

use crate::{support::*, training::large_batch_sgd};

fn pass(workers: usize) -> BatchNormPassConfig {
    BatchNormPassConfig::new().with_workers(workers)
}

/// Rows of two channels by two positions, in the order given.
fn rows(rows: Vec<[f32; 4]>, batch_size: usize) -> Arc<dyn DataLoader<Tensor<3>>> {
    struct Stack;
    impl Batcher<[f32; 4], Tensor<3>> for Stack {
        fn batch(&self, rows: Vec<[f32; 4]>, device: &Device) -> Tensor<3> {
            Tensor::from_data(TensorData::new(rows.concat(), [rows.len(), 2, 2]), device)
        }
    }
    DataLoaderBuilder::new(Stack).batch_size(batch_size).build(InMemDataset::new(rows))
}

#[test]
fn statistics_are_those_of_all_the_data_however_it_is_cut() {
    for device in devices() {
        for (workers, batch_size, records) in [(1, 1, 30), (3, 7, 100), (2, 256, 100), (5, 4, 3)] {
            let model = Net::normalized(0, &device);
            let fitted =
                pass(workers).run(&model, loader(records, batch_size), Net::forward).unwrap();
            assert_statistics(&fitted.norm.unwrap(), &input_statistics(0..records));
        }
    }
}

#[test]
fn sorted_data_far_from_zero_keeps_its_variance_at_any_momentum() {
    // Each worker sees another part of the range, so most of the variance lies between them.
    let data: Vec<_> = (0..90)
        .map(|id| [0, 1, 2, 3].map(|at| 1000.0 + id as f32 / 30.0 + noise(id, at)))
        .collect();
    let by_position = data.iter().flat_map(|row| [[row[0], row[2]], [row[1], row[3]]]);
    let (mean, variance) =
        column_statistics(&by_position.map(|pair| pair.map(f64::from).into()).collect::<Vec<_>>());
    for device in devices() {
        for momentum in [0.001, 0.1, 1.0 / 3.0, 1.0] {
            let norm = BatchNormConfig::new(2).with_momentum(momentum).init(&device);
            let fitted = pass(3).run(&norm, rows(data.clone(), 7), BatchNorm::forward).unwrap();
            assert_close(&values(fitted.running_mean.value()), &mean, 1e-6);
            assert_close(&values(fitted.running_var.value()), &variance, 1e-4);
        }
    }
}

#[derive(Module, Debug)]
struct Assorted {
    dropout: Dropout,
    measured: Vec<BatchNorm>,
    frozen: BatchNorm,
    inert: BatchNorm,
    unused: BatchNorm,
}

#[test]
fn dropout_is_off_and_only_live_layers_change() {
    for device in devices() {
        let norm = |momentum| BatchNormConfig::new(INPUTS).with_momentum(momentum).init(&device);
        let model = Assorted {
            dropout: DropoutConfig::new(0.5).init(),
            measured: vec![norm(0.1), norm(0.2)],
            frozen: norm(0.1).freeze(),
            inert: norm(0.0),
            unused: norm(0.1),
        };
        let forward = |model: &Assorted, batch: Batch| {
            let inputs = model.dropout.forward(batch.inputs);
            // The second layer is reached by the last, short batch only.
            let conditional = model.measured.iter().skip(1).filter(|_| inputs.dims()[0] < 8);
            for layer in
                [&model.frozen, &model.inert, &model.measured[0]].into_iter().chain(conditional)
            {
                let _ = layer.forward(inputs.clone());
            }
        };
        let stock = DataLoaderBuilder::new(Regression(|_: &[usize]| ())).batch_size(8);
        let fitted = pass(1)
            .run(&model, stock.build(InMemDataset::new((0..21).collect())), forward)
            .unwrap();

        assert_statistics(&fitted.measured[0], &input_statistics(0..21));
        assert_statistics(&fitted.measured[1], &input_statistics(16..21));
        for untouched in [&fitted.frozen, &fitted.inert, &fitted.unused] {
            assert_eq!(weights(untouched), weights(&model.unused));
        }
    }
}

#[test]
fn the_model_its_mode_and_the_loader_are_left_as_they_were() {
    for device in devices() {
        let (model, data) = (Net::normalized(0, &device), loader(40, 8));
        let before = weights(&model);
        let fitted = pass(2).run(&model, data.clone(), Net::forward).unwrap();
        assert_eq!((weights(&model), data.epoch()), (before, 0));

        let for_inference = pass(2).run(&model.valid(), data.clone(), Net::forward).unwrap();
        assert_eq!(weights(&for_inference), weights(&fitted));
        assert!(!for_inference.devices()[0].is_autodiff());

        let [fitted, model] =
            [fitted, model].map(|model| large_batch_sgd(model, &*loader(40, 8), 1));
        assert_eq!(
            weights(&fitted.hidden),
            weights(&model.hidden),
            "training must go on as before"
        );
    }
}

#[test]
fn the_result_loads_in_plain_burn() {
    for device in devices() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("model.bpk");
        let strategy = crate::training::local_sgd(2, 2);
        let rule = burn_convoy::optim::Rule::adamw();
        let trained =
            crate::training::train(strategy, Net::normalized(0, &device), rule, loader(40, 4), 1)
                .unwrap();
        let fitted = pass(2).run(&trained.model, loader(40, 4), Net::forward).unwrap();
        fitted.clone().save_file(&file).unwrap();
        assert_eq!(
            weights_hash(&Net::normalized(1, &device).load_file(&file)),
            weights_hash(&fitted)
        );
    }
}

#[test]
fn a_pass_that_cannot_work_is_an_error() {
    let norm = BatchNormConfig::new(2).init(&devices()[0]);
    let run = |data: Vec<[f32; 4]>| pass(2).run(&norm, rows(data, 2), BatchNorm::forward);
    assert_refused(run(Vec::new()), &["no data"]);
    assert_refused(run(vec![[1.0; 4], [f32::NAN; 4], [2.0; 4]]), &["not finite"]);
    assert_refused(pass(2).run(&norm, rows(vec![[1.0; 4]], 2), |_, _| ()), &["reached no"]);
    assert_refused(
        pass(2).run(&norm, rows(vec![[1.0; 4]], 2), |_, _| panic!("bad layer")),
        &["bad layer"],
    );
}
