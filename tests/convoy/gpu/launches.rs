//! Counts kernel launches. The observer hears a whole process, so each test has one to itself.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
    thread,
    time::Duration,
};

use burn::{
    data::dataloader::DataLoader, module::Param, nn::Embedding, optim::GradientsParams,
    tensor::DType,
};
use burn_convoy::{
    data::*,
    norm::BatchNormPassConfig,
    optim::{Rule, SparseEmbedding, UpdaterConfig, WeightAverage},
};
use cubecl::logging::{LaunchObservation, LaunchObserver};
use parking_lot::Mutex;

use super::*;
use crate::{
    optim::all_rules,
    transports::{again, argument},
};

#[derive(Default)]
struct Watch {
    kernels: Mutex<Vec<&'static str>>,
    /// While the test holds it, the device stands still.
    gate: Mutex<()>,
    was_waited_for: AtomicBool,
}

impl LaunchObserver for Watch {
    fn launched(&self, kernel: &'static str) {
        if !self.was_waited_for.load(Ordering::SeqCst)
            && self.gate.try_lock_for(Duration::from_secs(30)).is_none()
        {
            self.was_waited_for.store(true, Ordering::SeqCst);
        }
        self.kernels.lock().push(kernel);
    }
}

fn alone(test: impl FnOnce(&Device)) {
    if argument().is_some() {
        test(&gpu());
    } else {
        again(&[], "alone").unwrap_or_else(|printed| panic!("{printed}"));
    }
}

fn watching<T>(device: &Device, work: impl FnOnce(&Watch) -> T) -> (T, Arc<Watch>) {
    let watch = Arc::new(Watch::default());
    device.sync().unwrap();
    let _observation = LaunchObservation::new(watch.clone());
    let result = work(&watch);
    device.sync().unwrap();
    (result, watch)
}

fn launches<T>(device: &Device, work: impl FnOnce() -> T) -> (T, Vec<&'static str>) {
    let (result, watch) = watching(device, |_| work());
    (result, watch.kernels.lock().clone())
}

/// Whether `work` returns while the device stands still, which it cannot if it reads anything back.
fn never_waits<T>(device: &Device, work: impl FnOnce() -> T) -> bool {
    let (_result, watch) = watching(device, |watch| {
        let _gate = watch.gate.lock();
        work()
    });
    !watch.kernels.lock().is_empty() && !watch.was_waited_for.load(Ordering::SeqCst)
}

fn everything(rule: Rule) -> UpdaterConfig {
    let config = UpdaterConfig::new(rule).with_l1(0.1).with_l2(0.1).with_decoupled_decay(0.1);
    config.with_clip_value(Some(0.5)).with_average(Some(WeightAverage::ema(0.9)))
}

type Matrices = Vec<Param<Tensor<2>>>;

fn matrices(count: usize, dtype: DType, device: &Device) -> Matrices {
    (0..count).map(|seed| Param::from_tensor(noisy(seed, [5, 8], device).cast(dtype))).collect()
}

/// They are transposed views, as those of a convolution are.
fn gradients(model: &Matrices) -> GradientsParams {
    let mut grads = GradientsParams::new();
    for param in model {
        grads.register(
            param.id,
            noisy(9, [8, 5], &param.device().inner()).cast(param.dtype()).transpose(),
        );
    }
    grads
}

#[test]
fn a_step_is_one_launch_for_each_parameter() {
    alone(|device| {
        let rules = all_rules().into_iter().map(|rule| (rule, DType::F32));
        let narrow =
            [DType::F16, DType::BF16].into_iter().filter(|&dtype| device.supports_dtype(dtype));
        for (rule, dtype) in rules.chain(narrow.map(|dtype| (Rule::adamw(), dtype))) {
            let (mut updater, mut model) =
                (everything(rule).init().unwrap(), matrices(3, dtype, device));
            // The first step also makes the state.
            model = updater.step(0.0, model.clone(), gradients(&model));
            // The clone stands for that of Burn's `Learner`.
            let (grads, _clone) = (gradients(&model), model.clone());
            let (_, kernels) = launches(device, || updater.step(0.1, model, grads));
            assert_eq!(kernels.len(), 3, "{kernels:?}");
        }
    });
}

#[test]
fn clipping_by_norm_adds_a_launch_for_six_parameters_and_reads_nothing_back() {
    alone(|device| {
        let config = everything(Rule::adamw()).with_clip_norm(Some(0.1));
        let warmed = |count| {
            let (mut updater, model) =
                (config.init().unwrap(), matrices(count, DType::F32, device));
            let model = updater.step(0.1, model.clone(), gradients(&model));
            let grads = gradients(&model);
            move || updater.step(0.1, model, grads)
        };
        let [few, many] = [6, 24].map(|count| launches(device, warmed(count)).1.len());
        assert!(many - few == 18 + 3 && few <= 6 + 1 + 4, "{few} and {many}");
        assert!(never_waits(device, warmed(1)));
    });
}

#[test]
fn a_sparse_step_launches_the_same_kernels_on_any_table_and_copies_none() {
    alone(|device| {
        let kernels = [100, 100_000].map(|rows| {
            let weight = Param::from_tensor(noisy(0, [rows, 4], device));
            let mut table = SparseEmbedding::from(Embedding { weight });
            let mut updater = UpdaterConfig::new(Rule::adamw()).init().unwrap();
            let mut step = |table: SparseEmbedding, number: i32| {
                let rows = table.forward(Tensor::from_data([[number % 3, 50, 50]], device));
                let grads = GradientsParams::from_grads(rows.square().sum().backward(), &table);
                updater.step(0.1, table, grads)
            };
            table = (0..5).fold(table, &mut step);
            launches(device, || step(table, 5)).1
        });
        assert_eq!(kernels[0], kernels[1]);
        let count = |name| kernels[0].iter().filter(|kernel| kernel.contains(name)).count();
        // Burn copies a tensor with a unary kernel.
        assert_eq!(
            ["rows::gather", "rows::sum", "update::", "rows::scatter", "unary"].map(count),
            [2, 1, 1, 1, 0],
            "{kernels:?}"
        );
    });
}

#[test]
fn the_batch_norm_pass_joins_the_statistics_of_many_batches_before_it_reads_them() {
    alone(|device| {
        let pass = |batches: usize| {
            let model = Net::normalized(0, device);
            let run = || {
                BatchNormPassConfig::new()
                    .run(&model, loader(4 * batches, 4), |model, batch| model.forward(batch))
                    .unwrap()
            };
            let (outcome, kernels) = launches(device, run);
            assert_statistics(&outcome.model.norm.unwrap(), &input_statistics(0..4 * batches));
            // Joining is the only use of this kernel. What is read alone would have gaps between.
            kernels
                .chunk_by(|kernel, next| kernel == next)
                .filter(|run| run[0].contains("slice_assign"))
                .map(<[_]>::len)
                .max()
        };
        assert!(pass(20) >= Some(2 * 20));
    });
}

#[test]
fn the_next_batch_is_made_on_a_lasting_thread_before_it_is_asked_for() {
    let (sender, made) = mpsc::channel();
    let loader =
        watched_loader(6, 2, move |ids| sender.send((ids.to_vec(), thread::current())).unwrap());
    let on_gpu = loader.to_device(&gpu());
    let mut threads = Vec::new();
    for _epoch in 0..20 {
        let mut batches = on_gpu.iter();
        batches.next().unwrap().unwrap();
        let [_, (second, thread)] =
            [(); 2].map(|()| made.recv_timeout(Duration::from_secs(60)).unwrap());
        threads.push(thread.id());
        // The place is that of the batches delivered.
        let resumed = crate::support::loader(6, 2);
        resumed.load_state(&loader.state()).unwrap();
        let expected = values(batch(&second, &cpu()).inputs);
        assert_eq!(
            values(resumed.to_device(&cpu()).iter().next().unwrap().unwrap().inputs),
            expected
        );
        assert_eq!(
            batches.map(|batch| values(batch.unwrap().inputs)).collect::<Vec<_>>()[0],
            expected
        );
        made.recv().unwrap();
    }
    let distinct: std::collections::HashSet<_> = threads.iter().collect();
    assert!(distinct.len() <= 8 && !threads.contains(&thread::current().id()));
}

#[test]
fn tensors_that_a_sequence_batch_makes_early_are_those_that_it_would_make() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("rows.csv");
    let lines: String = (0..40).map(|row| format!("{},{row},{}\n", row % 3, 2 * row)).collect();
    std::fs::write(&path, format!("label,a,b\n{lines}")).unwrap();
    let read = |device: Device| {
        let randomizer =
            BlockRandomizerConfig::new(1).init(CsvConfig::new().open([&path]).unwrap()).unwrap();
        let tensors = |batch: Result<SequenceBatch, _>| {
            let batch = batch.unwrap();
            assert_refused(batch.rows("absent"), &["absent"]);
            (
                values(batch.rows("features").unwrap()),
                values(batch.labels("label").unwrap().float()),
            )
        };
        randomizer
            .loader(SequenceBatcher, 4)
            .unwrap()
            .to_device(&device)
            .iter()
            .map(tensors)
            .collect::<Vec<_>>()
    };
    assert_eq!(read(gpu()), read(cpu()));
}
