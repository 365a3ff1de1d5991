//! Back-propagation through time and contrastive divergence.

use burn::{
    nn::{
        Embedding, EmbeddingConfig, Gru, GruConfig, Linear, LinearConfig,
        loss::CrossEntropyLossConfig,
    },
    optim::GradientsParams,
};
use burn_convoy::{
    data::{ChunkSource, TextConfig},
    job::{Length, SampleConfig},
    nn::{RbmConfig, RbmUnits},
    optim::Rule,
    weights_hash,
};
use tempfile::tempdir;

use super::*;
use crate::{checkpoint::rewind, training::updater, transports::*};

const TEXT: &str = "the quick brown fox jumps over the lazy dog\n";

fn text_job(folder: &Path, algorithm: &str, rest: &str) -> Job {
    on_first_rank(|| fs::write(folder.join("fox.txt"), TEXT.repeat(3)).unwrap());
    let text = format!(
        "workspace = 'run'\nlength.epochs = 2\ncheckpoint.steps = 1\nkeep = 99\n{rest}
         data = {{ folder = 'fox.txt', train.text = {{ steps = 6, strips = 4 }}, test.text = {{ steps = 6, strips = 4 }} }}
         net.algorithm = {algorithm}
         net.layers = [{{ name = 'text', type = 'ids-input', stream = 'text' }}, {{ name = 'table', type = 'embedding', ids = 128, units = 8 }},
           {{ name = 'gru', type = 'gru', units = 16 }}, {{ name = 'scores', type = 'linear', units = 128 }},
           {{ name = 'next', type = 'ids-input', stream = 'next' }}, {{ name = 'loss', type = 'softmax-loss', sources = ['scores', 'next'] }}]"
    );
    pinned(load(folder, &text).unwrap())
}

#[derive(Module, Debug)]
struct CharRnn {
    table: Embedding,
    gru: Gru,
    scores: Linear,
}

#[test]
fn truncated_bptt_is_the_loop_over_strips() {
    let device = &devices()[0];
    for (algorithm, unroll, carries) in
        [("'bptt'", 6, false), ("{ bptt = { unroll = 4, carry = true } }", 4, true)]
    {
        let folder = tempdir().unwrap();
        let job = text_job(
            folder.path(),
            algorithm,
            "updater.rule = 'sgd'\nschedule.rate = 0.5\nsync = { workers = 3, method = 'all-reduce' }",
        );
        let (table, gru) =
            (EmbeddingConfig::new(128, 8).init(device), GruConfig::new(8, 16, true).init(device));
        let mut model = CharRnn { table, gru, scores: LinearConfig::new(16, 128).init(device) }
            .load_file(&job.config.pretrained[0]);
        let (text, mut sgd, mut state) = (TEXT.repeat(3).into_bytes(), updater(Rule::sgd()), None);
        for window in (0..5).chain(0..5) {
            let ids = |shift: usize| {
                let ids = (0..4)
                    .flat_map(|strip| &text[strip * 30 + window * 6 + shift..][..6])
                    .map(|&id| i32::from(id));
                Tensor::<2, Int>::from_data(TensorData::new(ids.collect(), [4, 6]), device)
            };
            state = state.filter(|_| carries && window > 0);
            let mut outputs = Vec::new();
            for stretch in model.table.forward(ids(0)).split(unroll, 1) {
                outputs.push(model.gru.forward(stretch, state));
                state = outputs
                    .last()
                    .map(|output| output.clone().slice_dim(1, -1).squeeze_dim(1).detach());
            }
            let scores = model.scores.forward(Tensor::cat(outputs, 1)).flatten(0, 1);
            let grads = CrossEntropyLossConfig::new()
                .init(device)
                .forward(scores, ids(1).flatten(0, 1))
                .backward();
            model = sgd.step(0.5, model.clone(), GradientsParams::from_grads(grads, &model));
        }
        let trained = job.train_net().unwrap().model;
        assert_close(&weights(&trained), &weights(&model), 1e-4);

        // The state follows its strip to another worker.
        rewind(&job.config.workspace, 7);
        let mut resized = job.clone();
        resized.config.sync.workers = 2;
        assert_close(&weights(&resized.train_net().unwrap().model), &weights(&trained), 1e-4);
    }
}

#[test]
fn each_algorithm_resumes_exactly_under_the_sync_methods() {
    on_every_transport(2, |threads| {
        for method in ["'diloco'", "{ servers.preset = 'all-reduce' }"] {
            let sync =
                format!("sync = {{ workers = {threads}, period.steps = 2, method = {method} }}");
            let machine = format!(
                "{sync}\ncheckpoint.steps = 1\nkeep = 99\nnet.algorithm.cd.k = 2\nnet.layers = [{{ name = 'x', type = 'input' }}, {{ name = 'rbm', type = 'rbm', units = 5 }}]"
            );
            let jobs: [&dyn Fn(&Path) -> Job; 2] =
                [&|folder| text_job(folder, "{ bptt.carry = true }", &sync), &|folder| {
                    job(folder, &machine).unwrap()
                }];
            for job in jobs {
                in_shared_folder(|folder| {
                    let job = job(folder);
                    let unbroken = weights_hash(&job.train_net().unwrap().model);
                    rewind(&job.config.workspace, 3);
                    assert_eq!(weights_hash(&job.train_net().unwrap().model), unbroken);
                });
            }
        }
    });
}

#[test]
fn a_state_is_not_carried_through_shuffled_windows() {
    let folder = tempdir().unwrap();
    let mut job = text_job(folder.path(), "{ bptt.carry = true }", "");
    job.config.data.as_mut().unwrap().shuffle = Some(true);
    assert_refused(job.train_net(), &["windows in order", "shuffle = false"]);
}

#[test]
fn a_net_that_has_learnt_a_text_goes_on_with_it() {
    let folder = tempdir().unwrap();
    let mut job = text_job(folder.path(), "{ bptt.carry = true }", "schedule.rate = 0.03");
    let mut sample = SampleConfig::default();
    (sample.prompt, sample.length, sample.temperature) = ("quick brown f".into(), 11, 0.1);
    (job.config.length, job.config.checkpoint, job.config.net.as_mut().unwrap().sample) =
        (Length::Epochs(60), Default::default(), Some(sample));
    job.train_net().unwrap();
    assert_eq!(
        fs::read_to_string(folder.path().join("run/sample.txt")).unwrap(),
        "quick brown fox jumps ov"
    );
}

#[test]
fn a_text_reads_the_same_however_it_was_saved() {
    let folder = tempdir().unwrap();
    let open = |content: &[u8]| {
        fs::write(folder.path().join("text.TXT"), content).unwrap();
        TextConfig::new()
            .with_steps(3)
            .with_strips(2)
            .open([folder.path()])
            .map(|source| source.identity())
    };
    fs::write(folder.path().join("picture.svg"), [0xff]).unwrap();
    fs::write(folder.path().join("._text.TXT"), [0xff]).unwrap();
    assert_eq!(
        open("\u{feff}café\r\nau\rlait\r\n".as_bytes()).unwrap(),
        open("café\nau\nlait\n".as_bytes()).unwrap()
    );
    assert_refused(open(b"caf\xe9 au lait"), &["text.TXT", "UTF-8"]);
    assert_refused(open(b"short"), &["too few"]);
}

/// The expected gradient of CD-1 for one record, by summing over all states of three binary units.
#[test]
fn contrastive_divergence_has_the_expected_gradient() {
    let (device, copies, visible) = (&devices()[0], 20_000, [0.9, 0.2]);
    let rbm = with_weights(
        RbmConfig::new(2, 3).init(device),
        (0..).map(|index| 2.0 * f64::from(noise(4, index))),
    );
    let (all, sigmoid) = (weights(&rbm), |x: f64| 1.0 / (1.0 + (-x).exp()));
    let up = |visible: [f64; 2]| -> [f64; 3] {
        std::array::from_fn(|j| sigmoid(all[6 + j] + visible[0] * all[j] + visible[1] * all[3 + j]))
    };
    let (hidden, mut expected) = (up(visible), vec![0.0; 12]);
    for state in 0..8 {
        let on = |j: usize| f64::from(state >> j & 1);
        let chance: f64 =
            (0..3).map(|j| on(j) * hidden[j] + (1.0 - on(j)) * (1.0 - hidden[j])).product();
        let dream: [f64; 2] = std::array::from_fn(|i| {
            sigmoid(all[9 + i] + (0..3).map(|j| on(j) * all[3 * i + j]).sum::<f64>())
        });
        let terms =
            (0..6).map(|at| dream[at / 3] * up(dream)[at % 3] - visible[at / 3] * hidden[at % 3]);
        let terms = terms
            .chain((0..3).map(|j| up(dream)[j] - hidden[j]))
            .chain((0..2).map(|i| dream[i] - visible[i]));
        let error = (0..2).map(|i| (dream[i] - visible[i]).powi(2)).sum();
        expected.iter_mut().zip(terms.chain([error])).for_each(|(sum, term)| *sum += chance * term);
    }

    let (keys, data) = (
        (0..copies as u64).collect::<Vec<_>>(),
        Tensor::<2>::from_data([visible], device).repeat_dim(0, copies),
    );
    let contrast = rbm.contrast(data.clone(), 1, &keys);
    let grads = contrast.objective.backward();
    let found = [
        values(rbm.weight.grad(&grads).unwrap()),
        values(rbm.bias.grad(&grads).unwrap()),
        values(rbm.visible_bias.grad(&grads).unwrap()),
        values(contrast.error),
    ];
    assert_close(&found.concat(), &expected, 0.01);

    // With Gaussian units on both sides and weights of the identity, a reconstruction is the data plus the noise.
    let gaussian = RbmConfig::new(2, 2)
        .with_visible(RbmUnits::Gaussian)
        .with_hidden(RbmUnits::Gaussian)
        .init(device);
    let gaussian = with_weights(gaussian, [1.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 0.0].into_iter());
    let contrast = gaussian.contrast(data, 3, &keys);
    assert_close(&values(contrast.error), &[2.0], 0.03);
    assert_close(
        &values(gaussian.weight.grad(&contrast.objective.backward()).unwrap()),
        &[3.0, 0.0, 0.0, 3.0],
        0.1,
    );
}
