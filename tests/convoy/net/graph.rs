use burn::{
    nn::{Linear, LinearConfig, loss::CrossEntropyLossConfig},
    optim::GradientsParams,
    train::TrainStep,
};
use burn_convoy::{
    job::Phase,
    optim::{Rule, UpdaterConfig},
};
use serde_json::Value;
use tempfile::tempdir;

use super::*;
use crate::transports::*;

#[derive(Module, Debug)]
struct Tied {
    encoder: Linear,
    decoder: Bias,
    scores: Linear,
}

#[derive(Module, Debug)]
struct Bias {
    bias: burn::module::Param<Tensor<1>>,
}

/// Listed out of order, with a branch, a tied weight and a layer for each phase.
const TIED: &str = r#"
updater = { rule = "sgd", l2 = 0.1 }
schedule.rate = 0.1
groups = [{ paths = ["scores.bias"], rate_scale = 4 }]
net.layers = [
  { name = "loss", type = "softmax-loss", sources = ["scores", "labels"] },
  { name = "labels", type = "ids-input" },
  { name = "x", type = "input", mean = 0.5, std = 0.25 },
  { name = "encoder", type = "linear", units = 5 },
  { name = "code", type = "tanh", only = "train" },
  { name = "decoder", type = "linear", units = 12, params.weight = { share = "encoder.weight", transposed = true } },
  { name = "sum", type = "add", sources = ["decoder", "x"] },
  { name = "scores", type = "linear", units = 3, params.bias = { rate_scale = 0.5, decay_scale = 0 } },
  { name = "fit", type = "euclidean-loss", sources = ["decoder", "x"], scale = 0.1, only = "train" },
]
"#;

#[test]
fn a_net_is_the_module_that_it_describes() {
    let (folder, device) = (tempdir().unwrap(), &devices()[0]);
    let mut job = pinned(job(folder.path(), TIED).unwrap());
    (job.config.length, job.config.data.as_mut().unwrap().shuffle) =
        (burn_convoy::job::Length::Steps(1), Some(false));
    let (trained, batch) = (job.train_net().unwrap().model, built(&job).unwrap().1);

    let [encoder, scores] = [5, 3].map(|units| LinearConfig::new(WIDTH, units).init(device));
    let plain = Tied {
        encoder,
        decoder: Bias { bias: burn::nn::Initializer::Zeros.init([WIDTH], device) },
        scores,
    };
    let mut plain = plain.load_file(&job.config.pretrained[0]);
    let x = (batch.rows("features").unwrap() - 0.5) / 0.25;
    let decode = |model: &Tied, code: Tensor<2>| {
        code.matmul(model.encoder.weight.val().transpose()) + model.decoder.bias.val().unsqueeze()
    };
    let decoded = decode(&plain, plain.encoder.forward(x.clone()).tanh());
    let entropy = CrossEntropyLossConfig::new()
        .init(device)
        .forward(plain.scores.forward(decoded.clone() + x.clone()), batch.labels("label").unwrap());
    let mut grads = (entropy + (decoded - x.clone()).square().sum() * (0.1 / 8.0)).backward();
    let (bias, sgd) = (plain.scores.bias.take(), UpdaterConfig::new(Rule::sgd()));
    let bias_grads = GradientsParams::from_module(&mut grads, &bias);
    plain = sgd.clone().with_l2(0.1).init().unwrap().step(
        0.1,
        plain.clone(),
        GradientsParams::from_grads(grads, &plain),
    );
    plain.scores.bias = sgd.init().unwrap().step(0.2, bias, bias_grads);
    assert_close(&weights(&trained), &weights(&plain), 1e-5);

    let tested = trained.train().forward(&batch, Phase::Test).unwrap().features;

    assert_close(
        &values(tested["decoder"].rows().unwrap()),
        &values(decode(&plain, plain.encoder.forward(x))),
        1e-5,
    );
}

#[test]
fn a_partitioned_net_equals_the_whole_one() {
    let text = |workers: usize, partition: &str| {
        format!(
            r#"
            sync = {{ workers = {workers}, method = "all-reduce" }}
            validate.steps = 3
            data.validation.csv.files = ["all.csv"]
            updater.rule.sgd.momentum = 0.5
            schedule.rate = 0.1
            net.partition = "{partition}"
            net.layers = [
              {{ name = "x", type = "input" }},
              {{ name = "image", type = "reshape", shape = [1, 3, 4] }},
              {{ name = "conv", type = "conv", filters = 5, kernel = 2 }},
              {{ name = "squash", type = "scaled-tanh" }},
              {{ name = "wide", type = "linear", units = 7 }},
              {{ name = "scores", type = "linear", units = 3, partition = "batch" }},
              {{ name = "labels", type = "ids-input" }},
              {{ name = "loss", type = "softmax-loss", sources = ["scores", "labels"] }},
            ]"#
        )
    };
    on_every_transport(4, |threads| {
        let run = |partition| {
            in_shared_folder(|folder| {
                let job = pinned(job(folder, &text(threads, partition)).unwrap());
                let (outcome, checkpoint) =
                    (job.train_net().unwrap(), folder.join("run/checkpoints/step-4"));
                on_first_rank(|| ());
                let saved =
                    [None, Some(&*checkpoint)].map(|from| job.test_net(from).unwrap()["test_loss"]);
                let lines = fs::read_to_string(folder.join("run/metrics.jsonl")).unwrap();
                let entries =
                    lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
                let validations = entries
                    .filter(|entry| entry["split"] == "validation")
                    .map(|entry| entry["metrics"]["loss"].as_f64().unwrap());
                [weights(&outcome.model), saved.into(), validations.collect()].concat()
            })
        };
        assert_close(&run("units"), &run("batch"), 1e-5);
    });
}

#[test]
fn the_graph_is_written_with_its_names_as_text() {
    let (folder, name) = (tempdir().unwrap(), "a\"]; b\\N &lt;");
    let layers = format!(
        "sync = {{ workers = 2, method = 'all-reduce' }}\nnet.layers = [{{ name = 'x', type = 'input' }}, \
         {{ name = '{name}', type = 'linear', units = 13, partition = 'units' }}, {{ name = 'back', type = 'linear', units = 12 }}, \
         {{ name = 'loss', type = 'euclidean-loss', sources = ['back', 'x'] }}]"
    );
    job(folder.path(), &layers).unwrap().train_net().unwrap();
    let graph: Value =
        serde_json::from_slice(&fs::read(folder.path().join("run/net.json")).unwrap()).unwrap();
    let node = &graph["nodes"][1];
    assert_eq!(
        [&node["id"], &node["output"], &node["placement"][1]],
        [name, "rows [13]", "worker 1: units 6..13 of all records"]
    );
    assert_eq!(
        [&graph["links"][0]["label"], &graph["links"][1]["label"]],
        ["all-gather", "all-to-all"]
    );
    let dot = fs::read_to_string(folder.path().join("run/net.dot")).unwrap();
    assert!(
        dot.contains(r#"1 [label="a\"]; b\\N &amp;lt;\nlinear\nrows [13]"#)
            && dot.contains("2 -> 3"),
        "{dot}"
    );
}

#[test]
fn a_bad_net_is_refused_with_its_layer_and_line() {
    let folder = tempdir().unwrap();
    for (layer, phrase) in [
        ("type = 'lineer'", "unknown layer type `lineer`, expected one of `accuracy`"),
        ("type = 'linear', unit = 3", "unknown field `unit`"),
        ("type = 'linear'", "missing field `units`"),
        ("type = 'linear', units = 0", "nonzero"),
        ("type = 'linear', units = 99999999999", "at most 2^24"),
        ("type = 'relu', sources = ['y']", "\"y\" is no layer"),
        ("type = 'relu', sources = ['bad']", "lead back to it"),
        ("type = 'add', sources = ['x', 'after']", "lead back to it"),
        ("type = 'relu', sources = ['x', 'x']", "needs 1 `sources`, and has 2"),
        ("type = 'conv', filters = 2, kernel = 3", "needs images, and gets rows [12]"),
        ("type = 'reshape', shape = [5, 2]", "product is 12"),
        ("type = 'softmax-loss', sources = ['x', 'x']", "needs ids"),
        ("type = 'input', stream = 'pixels'", "pixels"),
        ("type = 'linear', units = 3, params.wait.init = 'uniform'", "no parameter `wait`"),
        ("type = 'linear', units = 3, params.bias.init = 'gaussian-sqrt-fan-in'", "needs a matrix"),
        (
            "type = 'linear', units = 3, params.weight.share = 'after.weight'",
            "is [12, 3], and what it would `share` is [3, 4]",
        ),
        ("type = 'linear', units = 3, params.weight.share = 'bad.weight'", "no layer owns"),
        ("type = 'rbm', units = 3, partition = 'units'", "only linear and convolution"),
    ] {
        let text = format!(
            "net.layers = [\n{{ name = 'x', type = 'input' }},\n{{ name = 'bad', {layer} }},\n{{ name = 'after', type = 'linear', units = 4 }}]"
        );
        let refusal = job(folder.path(), &text).unwrap().train_net().err().unwrap().to_string();
        let is_placed = refusal.contains("line 8: layer \"bad\": ")
            || (phrase.contains("lead back") && refusal.contains("\"bad\""));
        assert!(is_placed && refusal.contains(phrase), "{layer}: {refusal}");
    }
    let unskippable = "net.layers = [{ name = 'x', type = 'input', only = 'test' }, { name = 'y', type = 'relu' }]";
    assert_refused(
        job(folder.path(), unskippable).unwrap().train_net(),
        &["layer \"y\"", "cannot be skipped"],
    );
    let lossless =
        "net.layers = [{ name = 'x', type = 'input' }, { name = 'y', type = 'linear', units = 1 }]";
    assert_refused(job(folder.path(), lossless).unwrap().train_net(), &["add a loss layer"]);
    fs::write(folder.path().join("narrow.csv"), "1,5,3\n").unwrap();
    let misfit = lossless
        .replace("}]", "}, { name = 'loss', type = 'euclidean-loss', sources = ['y', 'y'] }]");
    assert_refused(
        job(folder.path(), &format!("data.validation.csv.files = ['narrow.csv']\n{misfit}"))
            .unwrap()
            .train_net(),
        &["line 6", "validation data does not suit"],
    );

    assert!(!folder.path().join("run").exists());
}

#[test]
fn a_test_record_that_does_not_suit_the_net_is_an_error() {
    let folder = tempdir().unwrap();
    let net = "predictions = true
        net.layers = [{ name = 'x', type = 'input' }, { name = 'y', type = 'linear', units = 3 }, { name = 'out', type = 'output' },
          { name = 'label', type = 'ids-input' }, { name = 'loss', type = 'softmax-loss', sources = ['y', 'label'] }]";
    let job = job(folder.path(), net).unwrap();
    job.train_net().unwrap();
    let file = folder.path().join("all.csv");
    let with_fourth_class = fs::read_to_string(&file).unwrap() + "3" + &",0".repeat(WIDTH);
    let held_out = folder.path().join("new.csv");
    fs::write(&held_out, with_fourth_class).unwrap();
    let text =
        job_text(folder.path(), net).replace("test.csv.files = ['all", "test.csv.files = ['new");
    assert_refused(load(folder.path(), &text).unwrap().test_net(None), &["\"loss\"", "gets 3"]);
}

#[test]
fn only_the_partition_of_a_net_may_change_when_it_resumes() {
    let folder = tempdir().unwrap();
    let train = |input: &str, scores: &str| {
        let text = format!(
            "sync = {{ workers = 2, method = 'all-reduce' }}\nupdater.rule = 'sgd'\nnet.layers = [{{ name = 'x', type = 'input', {input} }},
             {{ name = 'scores', type = 'linear', {scores} }}, {{ name = 'labels', type = 'ids-input' }},
             {{ name = 'loss', type = 'softmax-loss', sources = ['scores', 'labels'], top = 2 }}]"
        );
        job(folder.path(), &text).unwrap().train_net()
    };
    assert_refused(train("std = 2", "units = 2"), &["line 10: layer \"loss\"", "gets 2"]);
    let unbroken = train("std = 2", "units = 3").unwrap();
    assert_eq!(Vec::from_iter(unbroken.metrics.keys()), ["test_loss", "test_top2_accuracy"]);
    crate::checkpoint::rewind(&folder.path().join("run"), 4);
    assert_close(
        &weights(&train("std = 2", "units = 3, partition = 'units'").unwrap().model),
        &weights(&unbroken.model),
        1e-5,
    );
    assert_refused(train("std = 3", "units = 3"), &["net layer x std was 2, and is 3"]);
}

#[test]
fn a_step_leaves_no_tensor_that_would_hold_the_weights() {
    let folder = tempdir().unwrap();
    let (net, batch) = built(&job(folder.path(), TIED).unwrap()).unwrap();
    let output = net.step(batch);
    assert_eq!(
        (output.grads.len(), output.item.features.len(), net.num_params()),
        (5, 0, 65 + 12 + 39)
    );
}
