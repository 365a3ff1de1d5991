use std::{
    fmt::Debug,
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind},
};

use burn::{
    module::ModuleDisplay,
    nn::Embedding,
    optim::{AdamConfig, GradientsAccumulator, ModuleOptimizer, grad_clipping::GradientClipping},
    train::{InferenceStep, Learner, RegressionOutput, TrainOutput, TrainStep},
};

use super::*;

pub const ROWS: usize = 40;
const WIDTH: usize = 3;

pub trait Table: Module + ModuleDisplay + Debug + From<Embedding> + 'static {
    fn rows(&self, ids: Tensor<2, Int>) -> Tensor<3>;
}

impl Table for Embedding {
    fn rows(&self, ids: Tensor<2, Int>) -> Tensor<3> {
        self.forward(ids)
    }
}

impl Table for SparseEmbedding {
    fn rows(&self, ids: Tensor<2, Int>) -> Tensor<3> {
        self.forward(ids)
    }
}

#[derive(Module, Debug)]
pub struct Scorer<T: Module> {
    pub table: T,
    bias: Param<Tensor<2>>,
}

type Dense = Scorer<Embedding>;
type Sparse = Scorer<SparseEmbedding>;

impl<T: Table> Scorer<T> {
    pub fn new(dtype: DType, device: &Device) -> Self {
        let param = |seed, shape| Param::from_tensor(noisy(seed, shape, device).cast(dtype));
        Self { table: Embedding { weight: param(1, [ROWS, WIDTH]) }.into(), bias: param(2, [1, 1]) }
    }

    /// Two lookups, which overlap.
    fn forward(&self, ids: Tensor<2, Int>) -> RegressionOutput {
        let context = self.table.rows(ids.clone().narrow(1, 0, 1) / 2);
        let output = (self.table.rows(ids) * context).sum_dims(&[1, 2]).squeeze_dim::<2>(2)
            + self.bias.val();
        RegressionOutput::new((output.clone() - 1.0).square().mean(), output.clone(), output)
    }
}

impl<T: Table> TrainStep for Scorer<T> {
    type Input = Tensor<2, Int>;
    type Output = RegressionOutput;

    fn step(&self, ids: Self::Input) -> TrainOutput<RegressionOutput> {
        let output = self.forward(ids);
        TrainOutput::new(self, output.loss.backward(), output)
    }
}

impl<T: Table> InferenceStep for Scorer<T> {
    type Input = Tensor<2, Int>;
    type Output = RegressionOutput;

    fn step(&self, ids: Self::Input) -> RegressionOutput {
        self.forward(ids)
    }
}

/// Skewed ids, two for each record: some repeat in a batch, some idle for long, and some never come.
pub fn skewed(records: &[usize], device: &Device) -> Tensor<2, Int> {
    let id = |record: usize, at| (noise(record, at).abs().powi(3) * (ROWS - 4) as f32) as i32;
    let ids = records.iter().flat_map(|&record| [id(record, 0), id(record, 1)]);
    Tensor::from_data(TensorData::new(ids.collect(), [records.len(), 2]), device)
}

fn gradients<T: Table>(model: &Scorer<T>, step: usize) -> GradientsParams {
    TrainStep::step(model, skewed(&[step], &model.devices()[0])).grads
}

pub fn fit<T: Table>(
    mut model: Scorer<T>,
    updater: &mut Updater,
    steps: Range<usize>,
) -> Scorer<T> {
    for step in steps {
        let grads = gradients(&model, step);
        model = updater.step(0.01 * (1.0 + (step as f64 / 7.0).sin()), model, grads);
    }
    model
}

/// The weights, and then their averages.
pub fn outcome(model: &impl Module, updater: &Updater) -> Vec<f64> {
    [weights(model), updater.averaged(model).as_ref().map(weights).unwrap_or_default()].concat()
}

fn assert_is_dense_training(config: &UpdaterConfig, steps: usize, device: &Device) {
    let (mut for_dense, mut for_sparse) = (config.init().unwrap(), config.init().unwrap());
    let dense = fit(Dense::new(DType::F64, device), &mut for_dense, 0..steps);
    let sparse = fit(Sparse::new(DType::F64, device), &mut for_sparse, 0..steps);
    println!("{config:?}");
    assert_close(&outcome(&sparse, &for_sparse), &outcome(&dense, &for_dense), 1e-8);
}

#[test]
fn every_rule_and_regulariser_gives_the_result_of_dense_training() {
    let window = Some(WeightAverage::Window { fraction: 0.5, min_steps: 1, max_steps: 20 });
    for rule in all_rules() {
        let plain = || ours(rule.clone());
        for config in [
            plain().with_clip_norm(Some(1.0)).with_clip_value(Some(0.5)),
            plain().with_decoupled_decay(0.1).with_average(window),
            plain().with_l2(0.1).with_average(Some(WeightAverage::ema(0.9))),
            plain().with_l1(0.5).with_decoupled_decay(0.1),
            plain().with_l1(0.5).with_l2(0.1),
            plain().with_l1(0.5).with_average(Some(WeightAverage::Mean { skip: 5 })),
        ] {
            assert_is_dense_training(&config, 90, &devices()[0]);
        }
    }
    for device in devices() {
        assert_is_dense_training(&ours(Rule::adamw()), 20, &device.gradient_checkpointing());
    }
}

#[test]
fn rows_that_idle_for_longer_than_the_history_is_kept_stay_exact() {
    let device = &devices()[0];
    let config = ours(Rule::sgd_with_momentum(0.9))
        .with_l2(1e-3)
        .with_average(Some(WeightAverage::ema(0.9999)));
    let mut updater = config.init().unwrap();
    let start =
        || Embedding { weight: Param::from_tensor(noisy(0, [300, 1], device).cast(DType::F64)) };
    let (mut table, mut by_hand) = (SparseEmbedding::from(start()), [1.0, 0.0]);
    let mut sizes = Vec::new();
    for step in 1..=17_500 {
        let loss = table.forward(Tensor::zeros([1, 1], device)).sum();
        let grads = GradientsParams::from_grads(loss.backward(), &table);
        table = updater.step(0.01, table, grads);
        by_hand[1] = 0.9 * by_hand[1] + 1e-3 * by_hand[0];
        by_hand[0] -= 0.01 * by_hand[1];
        if step % 500 == 0 && step > 16_500 {
            sizes.push(updater.to_record().into_bytes().unwrap().len());
            updater = config.init().unwrap().load_record(through_bytes(&updater));
        }
    }
    let expected: Vec<_> = weights(&start()).iter().map(|weight| weight * by_hand[0]).collect();
    assert_close(&weights(&table)[1..], &expected[1..], 1e-9);
    assert_eq!(sizes[0], sizes[1]);
}

#[test]
fn lazy_rows_rest_while_their_average_goes_on() {
    let device = &devices()[0];
    let config = ours(Rule::sgd_with_momentum(0.5)).with_l2(1.0).with_idle_rows(IdleRows::Lazy);
    let mut updater = config.with_average(Some(WeightAverage::Mean { skip: 0 })).init().unwrap();
    let mut table = SparseEmbedding::from(Embedding {
        weight: Param::from_tensor(Tensor::ones([3, 1], device)),
    });
    for step in 1..=100 {
        let ids = if step == 1 || step == 100 { [[1, 1]] } else { [[0, 0]] };
        let grads = GradientsParams::from_grads(
            table.forward(Tensor::from_data(ids, device)).sum().backward(),
            &table,
        );
        table = updater.step(0.1, table, grads);
    }
    // The velocity is 2 + 1, and then 1.5 + 2 + 0.7.
    assert_close(&weights(&table)[1..], &[0.28, 1.0], 1e-6);
    assert_close(
        &weights(&updater.averaged(&table).unwrap())[1..],
        &[(99.0 * 0.7 + 0.28) / 100.0, 1.0],
        1e-6,
    );
}

#[test]
fn saving_evaluating_and_resuming_at_any_step_change_no_bit() {
    let device = &devices()[0];
    let rules =
        [Rule::sgd_with_momentum(0.9), AdamWRule::new().with_beta_1(0.2).into(), Rule::adagrad()];
    for (rule, dtype) in rules.into_iter().zip([DType::F32, DType::F32, DType::F64]) {
        let config = ours(rule).with_average(Some(WeightAverage::window(0.5)));
        let mut updater = config.init().unwrap();
        let expected = outcome(&fit(Sparse::new(dtype, device), &mut updater, 0..70), &updater);

        let (mut model, mut updater) = (Sparse::new(dtype, device), config.init().unwrap());
        for step in 0..70 {
            model = fit(model, &mut updater, step..step + 1);
            InferenceStep::step(&model.valid(), skewed(&[1, 2, 3, 4], &device.clone().inner()));
            let _thrown_away = (gradients(&model, 1000), updater.averaged(&model));
            if step % 3 == 0 {
                model = Sparse::new(dtype, device).load_record(model.into_record());
                updater = config.init().unwrap().load_record(through_bytes(&updater));
            }
        }
        assert_eq!(outcome(&model, &updater), expected);
    }
}

#[test]
fn records_fit_both_kinds_of_embedding_and_loaded_weights_count() {
    for device in devices() {
        let config = ours(Rule::adam());
        let (mut for_dense, mut for_sparse) = (config.init().unwrap(), config.init().unwrap());
        let dense = fit(Dense::new(DType::F32, &device), &mut for_dense, 0..5);
        let sparse = fit(Sparse::new(DType::F32, &device), &mut for_sparse, 0..5);
        assert_eq!(
            weights(&Dense::new(DType::F32, &device).load_record(sparse.clone().into_record())),
            weights(&sparse)
        );
        assert_eq!(
            weights(&Sparse::new(DType::F32, &device).load_record(dense.clone().into_record())),
            weights(&dense)
        );
        assert_eq!(Module::num_params(&sparse), ROWS * WIDTH + 1);

        let others = || (0..).map(|index| f64::from(noise(9, index)));
        let dense = fit(with_weights(dense, others()), &mut for_dense, 5..9);
        let sparse = fit(with_weights(sparse, others()), &mut for_sparse, 5..9);
        assert_close(&weights(&sparse), &weights(&dense), 1e-5);
    }
}

fn under_learner<T: Table>(device: &Device) -> Vec<Vec<f64>> {
    let optimizer = ours(Rule::adamw()).init().unwrap().try_into().unwrap();
    let (mut learner, mut kept) =
        (Learner::new(Scorer::<T>::new(DType::F32, device), optimizer, LR), Vec::new());
    for step in 0..6 {
        let mut sum = GradientsAccumulator::new();
        for record in 3 * step..3 * step + 3 {
            sum.accumulate(&learner.model(), learner.train_step(skewed(&[record], device)).grads);
        }
        learner.lr_step();
        learner.optimizer_step(sum.grads());
        kept.push(if step % 2 == 0 { learner.model() } else { learner.model().valid() });
    }
    kept.iter().map(weights).collect()
}

#[test]
fn under_a_learner_gradients_accumulate_and_kept_copies_stand_still() {
    for device in devices() {
        assert_close(
            &under_learner::<SparseEmbedding>(&device).concat(),
            &under_learner::<Embedding>(&device).concat(),
            1e-5,
        );
    }
}

#[test]
fn a_frozen_table_does_not_train() {
    let mut model = Sparse::new(DType::F32, &devices()[0]);
    model.table = model.table.freeze();
    let before = weights(&model.table);
    let model = fit(model.valid().train(), &mut ours(Rule::adamw()).init().unwrap(), 0..3);
    assert_eq!(weights(&model.table), before);
}

#[cfg(feature = "flex")]
#[test]
fn a_table_of_16_bits_has_master_weights() {
    let device = Device::flex().autodiff();
    let ones = Tensor::ones([2, 1], (&device, DType::BF16));
    let (mut table, mut updater) = (
        SparseEmbedding::from(Embedding { weight: Param::from_tensor(ones) }),
        ours(Rule::sgd()).init().unwrap(),
    );
    for _ in 0..1024 {
        let grads = GradientsParams::from_grads(
            table.forward(Tensor::zeros([1, 1], &device)).sum().backward(),
            &table,
        );
        table = updater.step(1.0 / 4096.0, table, grads);
    }
    assert_eq!(weights(&table), [0.75, 1.0]);
}

#[test]
fn what_cannot_work_says_what_to_change() {
    let device = &devices()[0];
    let panic_of = |work: &dyn Fn()| {
        let payload = catch_unwind(AssertUnwindSafe(work)).unwrap_err();
        Err::<(), _>(
            payload
                .downcast_ref::<String>()
                .cloned()
                .or(payload.downcast_ref::<&str>().map(|text| text.to_string()))
                .unwrap(),
        )
    };
    let with = |optimizer: ModuleOptimizer| {
        panic_of(&|| {
            drop(fit(Sparse::new(DType::F32, device), &mut optimizer.clone().into(), 0..1))
        })
    };
    assert_refused(with(AdamConfig::new().init()), &["needs burn-convoy's `Updater`"]);
    let plain = ModuleOptimizer::from(ours(Rule::sgd()).build().unwrap());
    assert_refused(
        with(plain.with_grad_clipping(GradientClipping::Norm(5.0))),
        &["clip through `UpdaterConfig`"],
    );
    let stray =
        || drop(Sparse::new(DType::F32, device).table.forward(Tensor::from_data([[40]], device)));
    assert_refused(panic_of(&stray), &["id 40", "40 rows"]);
}

/// Idles, trains, idles for long, and trains again, with its state moved to `Second` halfway.
fn with_pauses<First: Table, Second: Table>(
    before: &UpdaterConfig,
    after: &UpdaterConfig,
) -> Vec<f64> {
    fn pause<M: Module>(model: M, updater: &mut Updater, steps: usize) -> M {
        (0..steps).fold(model, |model, _| updater.step(LR, model, GradientsParams::new()))
    }
    let (device, mut updater) = (&devices()[0], before.init().unwrap());
    let model =
        fit(pause(Scorer::<First>::new(DType::F64, device), &mut updater, 3), &mut updater, 0..6);
    let model = fit(pause(model, &mut updater, 40), &mut updater, 6..12);
    let mut updater = after.init().unwrap().load_record(through_bytes(&updater));
    let model = fit(
        Scorer::<Second>::new(DType::F64, device).load_record(model.into_record()),
        &mut updater,
        12..40,
    );
    outcome(&model, &updater)
}

#[test]
fn pauses_a_new_average_and_the_other_kind_of_embedding_keep_the_state() {
    let plain = ours(AdamRule::new().with_beta_1(0.2));
    let averaging = plain.clone().with_average(Some(WeightAverage::Mean { skip: 1 }));
    for (before, after) in [(&averaging, &averaging), (&plain, &averaging), (&averaging, &plain)] {
        let expected = with_pauses::<Embedding, Embedding>(before, after);
        assert_close(
            &expected[..=ROWS * WIDTH],
            &with_pauses::<Embedding, Embedding>(&plain, &plain),
            1e-12,
        );
        assert_close(
            &with_pauses::<SparseEmbedding, SparseEmbedding>(before, after),
            &expected,
            1e-9,
        );
        assert_close(&with_pauses::<SparseEmbedding, Embedding>(before, after), &expected, 1e-9);
        assert_close(&with_pauses::<Embedding, SparseEmbedding>(before, after), &expected, 1e-9);
    }
}

#[test]
fn a_penalty_that_a_visitor_builds_trains_all_rows() {
    struct Penalty(Tensor<1>);
    impl burn::module::ModuleVisitor for Penalty {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            self.0 = self.0.clone() + param.val().square().sum();
        }
    }
    let device = &devices()[0];
    let table = SparseEmbedding::from(Embedding {
        weight: Param::from_tensor(Tensor::ones([3, 1], device)),
    });
    assert_eq!(table.forward(Tensor::zeros([2, 0], device)).dims(), [2, 0, 1]);
    let mut loss = Penalty(table.forward(Tensor::zeros([1, 1], device)).sum());
    table.visit(&mut loss);
    let grads = GradientsParams::from_grads(loss.0.backward(), &table);
    assert_close(
        &weights(&ours(Rule::sgd()).init().unwrap().step(0.1, table, grads)),
        &[0.7, 0.8, 0.8],
        1e-6,
    );
}
