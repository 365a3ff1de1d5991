use std::sync::Arc;

use burn::{
    data::{
        dataloader::{DataLoader, DataLoaderBuilder, batcher::Batcher},
        dataset::InMemDataset,
    },
    module::{ModuleMapper, Param},
    nn::{BatchNorm, BatchNormConfig, Dropout, DropoutConfig, Linear, norm::Normalization},
    prelude::*,
    tensor::{DType, activation::relu},
};
use burn_convoy::{
    data::{BlockRandomizerConfig, Window},
    norm::*,
    weights_hash,
};

use crate::{
    data::Scripted, support::*, training::large_batch_sgd, transports::on_every_transport,
};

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
                pass(workers).run(&model, loader(records, batch_size), Net::forward).unwrap().model;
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
            let fitted =
                pass(3).run(&norm, rows(data.clone(), 7), BatchNorm::forward).unwrap().model;
            assert_close(&values(fitted.running_mean.value()), &mean, 1e-6);
            assert_close(&values(fitted.running_var.value()), &variance, 1e-4);
        }
    }
}

#[derive(Module, Debug)]
struct Assorted {
    dropout: Dropout,
    rare: Option<Normalization>,
    usual: Vec<BatchNorm>,
    frozen: BatchNorm,
    unused: BatchNorm,
}

fn in_order(records: usize, batch_size: usize) -> Arc<dyn DataLoader<Batch>> {
    let stock = DataLoaderBuilder::new(Regression(|_: &[usize]| ())).batch_size(batch_size);
    stock.build(InMemDataset::new((0..records).collect()))
}

#[test]
fn dropout_is_off_and_only_live_layers_change() {
    for (device, passes) in devices()
        .iter()
        .flat_map(|device| [(device, Passes::LayerByLayer), (device, Passes::Single)])
    {
        let norm = |momentum| BatchNormConfig::new(INPUTS).with_momentum(momentum).init(device);
        let model = Assorted {
            dropout: DropoutConfig::new(0.5).init(),
            rare: Some(norm(0.2).into()),
            usual: vec![norm(0.1)],
            frozen: norm(0.1).freeze(),
            unused: norm(0.1),
        };
        let forward = |model: &Assorted, batch: Batch| {
            let inputs = model.dropout.forward(batch.inputs);
            let _ = (model.frozen.forward(inputs.clone()), model.usual[0].forward(inputs.clone()));
            // Only the last, short batch gets here.
            model.rare.as_ref().filter(|_| inputs.dims()[0] < 8).map(|rare| rare.forward(inputs))
        };
        let refitted = pass(1).with_passes(passes).run(&model, in_order(21, 8), forward).unwrap();

        let Assorted { rare: Some(Normalization::Batch(rare)), usual, frozen, unused, .. } =
            &refitted.model
        else {
            panic!()
        };
        assert_statistics(&usual[0], &input_statistics(0..21));
        assert_statistics(rare, &input_statistics(16..21));
        assert_eq!(
            [weights(frozen), weights(unused)],
            [weights(&model.frozen), weights(&model.unused)]
        );
        let listed: Vec<_> =
            refitted.layers.iter().map(|layer| (&*layer.path, layer.samples)).collect();
        assert_eq!(listed, [("usual.0", 21), ("rare.Batch", 5), ("unused", 0)]);
    }
}

/// Declared in another order than it runs in.
#[derive(Module, Debug)]
struct Block {
    second_norm: BatchNorm,
    second: Linear,
    dropout: Dropout,
    first_norm: BatchNorm,
    first: Linear,
}

fn residual(
    blocks: &[Block],
    mut x: Tensor<3>,
    mut norm: impl FnMut(&BatchNorm, Tensor<3>) -> Tensor<3>,
) -> Tensor<3> {
    let mix = |linear: &Linear, x: Tensor<3>| linear.forward(x.swap_dims(1, 2)).swap_dims(1, 2);
    for block in blocks.iter().rev() {
        let inner =
            block.dropout.forward(relu(norm(&block.first_norm, mix(&block.first, x.clone()))));
        x = x + norm(&block.second_norm, mix(&block.second, inner));
    }
    x
}

#[test]
fn each_layer_of_a_deep_net_matches_the_whole_data_in_f64() {
    struct Widen;
    impl ModuleMapper for Widen {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            param.map(|tensor| tensor.cast(DType::F64))
        }
    }
    let device = &devices()[0];
    let linear = |seed| Linear {
        weight: Param::from_tensor(noisy(seed, [2, 2], device) + Tensor::eye(2, device)),
        bias: None,
    };
    let (norm, dropout) =
        (|| BatchNormConfig::new(2).init(device), || DropoutConfig::new(0.5).init());
    let block = |at: usize| Block {
        second_norm: norm(),
        second: linear(2 * at),
        dropout: dropout(),
        first_norm: norm(),
        first: linear(2 * at + 1),
    };
    let model: Vec<_> = (0..10).map(block).collect();
    // Three classes, in order.
    let data: Vec<_> =
        (0..24).map(|id| [0, 1, 2, 3].map(|at| (id / 8 * at) as f32 + noise(id, at))).collect();

    let (mut expected, plain) = (Vec::new(), device.clone().inner());
    let whole = Tensor::<3>::from_data(TensorData::new(data.concat(), [data.len(), 2, 2]), &plain)
        .cast(DType::F64);
    let _ = residual(&model.valid().map(&mut Widen), whole, |_, x| {
        let (mean, variance) = column_statistics(
            &values(x.clone().swap_dims(1, 2)).chunks(2).map(Vec::from).collect::<Vec<_>>(),
        );
        let tensor = |values: &[f64]| {
            Tensor::<1>::from_data(values, (&plain, DType::F64)).reshape([1, 2, 1])
        };
        let normalized = (x - tensor(&mean)) / (tensor(&variance) + 1e-5).sqrt();
        expected.push((mean, variance));
        normalized
    });

    let check = |config: BatchNormPassConfig, batch_size| {
        let forward = |model: &Vec<Block>, x| residual(model, x, BatchNorm::forward);
        let refitted = config.run(&model, rows(data.clone(), batch_size), forward).unwrap();
        assert_eq!(refitted.layers[1].path, "9.second_norm");
        let layers =
            refitted.model.iter().rev().flat_map(|block| [&block.first_norm, &block.second_norm]);
        for (layer, (mean, variance)) in layers.zip(&expected) {
            let (found_mean, found_variance) =
                (values(layer.running_mean.value()), values(layer.running_var.value()));
            for channel in 0..2 {
                assert!(
                    (found_mean[channel] - mean[channel]).abs() < 1e-4 * variance[channel].sqrt()
                );
                assert!((found_variance[channel] / variance[channel] - 1.0).abs() < 1e-4);
            }
        }
    };
    on_every_transport(3, |threads| {
        for batch_size in [1, 7, 256] {
            check(pass(threads), batch_size);
            if threads > 1 {
                check(
                    pass(1).with_stop_early(batch_size == 1).with_max_samples(usize::MAX),
                    batch_size,
                );
            }
        }
    });
}

#[test]
fn batches_are_pooled_averaged_or_weighted_as_asked() {
    let device = &devices()[0];
    // Two batches: each channel sees {1, 3}, and then {2, 6}.
    let data = || rows(vec![[1.0, 3.0, 1.0, 3.0], [2.0, 6.0, 2.0, 6.0]], 1);
    let norm = BatchNormConfig::new(2).init(device);
    let pooled = pass(2).run(&norm, data(), BatchNorm::forward).unwrap();
    assert_statistics(&pooled.model, &(vec![3.0; 2], vec![3.5; 2]));
    assert_close(
        &[pooled.layers[0].mean_shift, pooled.layers[0].variance_ratio],
        &[3.0 / 3.5_f64.sqrt(), 3.5],
        1e-4,
    );
    let averaged =
        pass(2).with_variance(Variance::BatchAverage).run(&norm, data(), BatchNorm::forward);
    assert_statistics(&averaged.unwrap().model, &(vec![3.0; 2], vec![2.5; 2]));
    let weight = |batch: &Tensor<3>| if values(batch.clone())[0] == 1.0 { 3 } else { 1 };
    let weighted = pass(1).run_weighted(&norm, data(), BatchNorm::forward, weight);
    assert_statistics(&weighted.unwrap().model, &(vec![2.5; 2], vec![2.5; 2]));
}

#[test]
fn a_limited_sample_spans_sorted_data() {
    const RECORDS: usize = 3000;
    let norm = BatchNormConfig::new(2).init(&devices()[0]);
    let batch = |ids: Vec<usize>, device: &Device| {
        Ok(Tensor::<1>::from_floats(
            &ids.iter().map(|&id| id as f32).collect::<Vec<_>>()[..],
            device,
        )
        .reshape([-1, 1, 1])
        .repeat(&[1, 2, 2]))
    };
    let ours = |config: BlockRandomizerConfig| {
        config
            .init(Scripted {
                records: RECORDS,
                read: |ids: std::ops::Range<usize>| Ok(ids.collect()),
            })
            .unwrap()
            .loader_with(8, batch)
            .unwrap() as Arc<dyn DataLoader<_>>
    };
    let burns = rows((0..RECORDS).map(|id| [id as f32; 4]).collect(), 8);
    let [whole, narrow] = [400, 4]
        .map(|chunks| ours(BlockRandomizerConfig::new(0).with_window(Window::Chunks(chunks))));
    for loader in [burns, ours(BlockRandomizerConfig::unshuffled()), whole, narrow] {
        for passes in [Passes::LayerByLayer, Passes::Single] {
            let refitted = pass(3)
                .with_passes(passes)
                .with_max_samples(384)
                .run(&norm, loader.clone(), BatchNorm::forward)
                .unwrap();
            assert!(refitted.layers[0].samples.abs_diff(384) <= 3 * 8);
            assert_close(&values(refitted.model.running_mean.value()), &[1500.0; 2], 0.2);
            assert_close(&values(refitted.model.running_var.value()), &[750_000.0; 2], 0.2);
        }
    }
}

#[test]
fn the_model_its_mode_and_the_loader_are_left_as_they_were() {
    for device in devices() {
        let (model, data) = (Net::normalized(0, &device), loader(40, 8));
        let before = weights(&model);
        let fitted = pass(2).run(&model, data.clone(), Net::forward).unwrap().model;
        assert_eq!((weights(&model), data.epoch()), (before, 0));

        let for_inference = pass(2).run(&model.valid(), data.clone(), Net::forward).unwrap().model;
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
        let fitted = pass(2).run(&trained.model, loader(40, 4), Net::forward).unwrap().model;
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

    let config = |momentum| BatchNormConfig::new(2).with_momentum(momentum).init(&devices()[0]);
    let (model, data) =
        (vec![config(0.1), config(0.1), config(0.0)], || rows(vec![[1.0; 4]; 3], 2));
    let through = |path: [&'static [usize]; 2]| {
        move |model: &Vec<BatchNorm>, x: Tensor<3>| {
            path[x.dims()[0] - 1].iter().fold(x, |x, &layer| model[layer].forward(x))
        }
    };
    for passes in [Passes::LayerByLayer, Passes::Single] {
        let pass = pass(1).with_passes(passes);
        assert_refused(pass.run(&model, data(), through([&[0, 1, 1]; 2])), &["`1` runs twice"]);
        assert_refused(
            pass.run(&model, data(), through([&[0, 2]; 2])),
            &["`2` cannot be measured", "momentum is 0"],
        );
    }
    assert_refused(
        pass(1).run(&model, data(), through([&[0, 1], &[1, 0]])),
        &["`0` runs both before and after"],
    );
}
