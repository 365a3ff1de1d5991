//! The built-in layers and initializers, against their formulas.

use burn_convoy::job::{Features, Phase, Scored};
use tempfile::tempdir;

use super::*;

/// The output of each of `layers` for the first record. They follow `x`, `image` and `labels`.
fn outputs(layers: &str) -> impl Fn(&str) -> Vec<f64> {
    let folder = tempdir().unwrap();
    let text = format!(
        "net.layers = [{{ name = 'labels', type = 'ids-input' }}, {{ name = 'x', type = 'input' }}, \
         {{ name = 'scores', type = 'linear', units = 3 }}, {{ name = 'loss', type = 'softmax-loss', sources = ['scores', 'labels'] }}, \
         {{ name = 'image', type = 'reshape', shape = [3, 2, 2], sources = ['x'] }}, {layers}]"
    );
    let (net, batch) = built(&job(folder.path(), &text).unwrap()).unwrap();
    let features = net.forward(&batch, Phase::Test).unwrap().features;
    move |name| match &features[name] {
        Features::Ids(ids) => values(ids.clone().float().narrow(0, 0, 1)),
        other => values(other.rows().unwrap().narrow(0, 0, 1)),
    }
}

#[test]
fn layers_without_weights_follow_their_formulas() {
    let output = outputs(
        "{ name = 'lrn', type = 'lrn', size = 3 },
         { name = 'max', type = 'max-pool', kernel = 2, sources = ['image'] },
         { name = 'mean', type = 'mean-pool', kernel = 2, sources = ['image'] },
         { name = 'both', type = 'concat', sources = ['max', 'mean'] },
         { name = 'stanh', type = 'scaled-tanh', sources = ['x'] },
         { name = 'part', type = 'slice', parts = 5, part = 2, sources = ['x'] },
         { name = 'soft', type = 'softmax' },
         { name = 'top', type = 'top', top = 2, sources = ['mean'] },
         { name = 'hot', type = 'one-hot', ids = 3 },
         { name = 'same', type = 'identity' }",
    );
    let x = features(0);
    let neighbours = |at: usize| {
        (0..3)
            .filter(|channel| at.abs_diff(channel * 4 + at % 4) <= 4)
            .map(|channel| x[channel * 4 + at % 4].powi(2))
            .sum::<f64>()
    };
    assert_close(
        &output("lrn"),
        &(0..WIDTH).map(|at| x[at] * (1.0 + neighbours(at) / 3.0).powf(-0.75)).collect::<Vec<_>>(),
        1e-5,
    );
    let means: Vec<_> = x.chunks(4).map(|map| map.iter().sum::<f64>() / 4.0).collect();
    let maxima = x.chunks(4).map(|map| map.iter().copied().fold(0.0, f64::max));
    assert_close(&output("both"), &maxima.chain(means.clone()).collect::<Vec<_>>(), 1e-6);
    assert_close(
        &output("stanh"),
        &x.iter().map(|x| 1.715_904_7 * (2.0 * x / 3.0).tanh()).collect::<Vec<_>>(),
        1e-5,
    );
    let total: f64 = x[4..7].iter().map(|x| x.exp()).sum();
    assert_close(
        &output("soft"),
        &x[4..7].iter().map(|x| x.exp() / total).collect::<Vec<_>>(),
        1e-5,
    );
    let mut order = [0, 1, 2];
    order.sort_by(|&one, &other| means[other].total_cmp(&means[one]));
    assert_eq!(output("top"), [order[0] as f64, order[1] as f64]);
    assert_eq!(
        output("same"),
        order[..2]
            .iter()
            .flat_map(|&id| (0..3).map(move |at| f64::from(at == id)))
            .collect::<Vec<_>>()
    );
}

#[test]
fn initializers_have_their_spread() {
    let (inputs, outputs) = (WIDTH as f64, 4000.0);
    for (init, mean, variance) in [
        ("{ constant.value = 0.5 }", 0.5, 0.0),
        ("{ gaussian = { mean = 2, std = 3 } }", 2.0, 9.0),
        ("{ uniform = { low = 0, high = 6 } }", 3.0, 3.0),
        ("'gaussian-sqrt-fan-in'", 0.0, 1.0 / inputs),
        ("'uniform-sqrt-fan-in'", 0.0, 1.0 / inputs),
        ("'uniform-sqrt-fan-in-out'", 0.0, 1.0 / (3.0 * (inputs + outputs))),
    ] {
        let text = format!(
            "net.layers = [{{ name = 'x', type = 'input' }}, {{ name = 'y', type = 'linear', units = 4000, bias = false, params.weight.init = {init} }}, \
             {{ name = 'loss', type = 'euclidean-loss', sources = ['y', 'y'] }}]"
        );
        let drawn = weights(&built(&job(tempdir().unwrap().path(), &text).unwrap()).unwrap().0);
        let (means, variances) =
            column_statistics(&drawn.iter().map(|&weight| vec![weight]).collect::<Vec<_>>());
        assert!(
            (means[0] - mean).abs() <= 0.05 * f64::sqrt(variance)
                && (variances[0] - variance).abs() <= 0.05 * variance,
            "{init}: {means:?} {variances:?}"
        );
    }
}

#[test]
fn padding_counts_in_no_loss_and_no_last_step() {
    let folder = tempdir().unwrap();
    let lengths = [3, 1, 4, 2, 5];
    let lines = lengths.iter().enumerate().flat_map(|(id, &length)| {
        (0..length).map(move |step| format!("{id} |word {} |tag {}\n", (id + step) % 4, step % 3))
    });
    fs::write(folder.path().join("tags.ctf"), lines.collect::<String>()).unwrap();
    let outcome = |batch: usize, workers: usize, sparse: bool| {
        let source = "{ files = ['tags.ctf'], streams = [{ name = 'word', dim = 1 }, { name = 'tag', dim = 1 }] }";
        let text = format!(
            "workspace = 'run-{batch}-{workers}'\nlength.epochs = 2\npredictions = true\nupdater.rule = 'sgd'\nschedule.rate = 0.5
             sync = {{ workers = {workers}, method = 'all-reduce' }}
             data = {{ global_batch_size = {batch}, train.ctf = {source}, test.ctf = {source} }}
             net.layers = [{{ name = 'words', type = 'ids-input', stream = 'word' }}, {{ name = 'table', type = 'embedding', ids = 4, units = 3, sparse = {sparse} }},
               {{ name = 'gru', type = 'gru', units = 3 }}, {{ name = 'tags', type = 'ids-input', stream = 'tag' }},
               {{ name = 'loss', type = 'softmax-loss', sources = ['gru', 'tags'] }},
               {{ name = 'end', type = 'last', stream = 'word', sources = ['gru'] }}, {{ name = 'state', type = 'output' }}]"
        );
        let job = pinned(load(folder.path(), &text).unwrap());
        let (outcome, written) = (
            job.train_net().unwrap(),
            fs::read_to_string(job.config.workspace.join("predictions.csv")).unwrap(),
        );
        assert_eq!(outcome.samples_seen, 30);
        let states = written
            .strip_prefix("state_0,state_1,state_2\n")
            .unwrap()
            .split(['\n', ','])
            .filter_map(|cell| cell.parse().ok());
        let (net, batch) = (outcome.model, built(&job).unwrap().1);
        let alone = SequenceBatch::new(batch.sequences()[1..2].to_vec(), &job.device().unwrap());
        let figures =
            [outcome.metrics.into_values().collect(), states.collect(), weights(&net)].concat();
        assert_close(
            &values(net.forward(&alone, Phase::Test).unwrap().predictions().remove(0).1),
            &figures[5..8],
            1e-5,
        );
        figures
    };
    // Five workers have a sequence each, and so no padding.
    assert_close(&outcome(5, 1, true), &outcome(5, 5, false), 1e-5);
}

#[test]
fn padding_counts_in_no_distance_and_is_not_written() {
    let (folder, lengths) = (tempdir().unwrap(), [2, 1, 4, 3]);
    let lines = lengths.iter().enumerate().flat_map(|(id, &length)| {
        (1..=length).map(move |step| format!("{id} |x {step} |y {}\n", 2 * step))
    });
    fs::write(folder.path().join("series.ctf"), lines.collect::<String>()).unwrap();
    for batch in [1, 2, 4] {
        let source = "{ files = ['series.ctf'], streams = [{ name = 'x', dim = 1 }, { name = 'y', dim = 1 }] }";
        let text = format!(
            "workspace = 'run-{batch}'\nlength.epochs = 1\npredictions = true\nschedule.rate = 0
             data = {{ batch_size = {batch}, train.ctf = {source}, test.ctf = {source} }}
             net.layers = [{{ name = 'x', type = 'sequence-input', stream = 'x' }},
               {{ name = 'guess', type = 'linear', units = 1, params.weight.init.constant.value = 2, params.bias.init.constant.value = 3 }},
               {{ name = 'out', type = 'output' }}, {{ name = 'y', type = 'sequence-input', stream = 'y' }},
               {{ name = 'loss', type = 'euclidean-loss', sources = ['guess', 'y'] }}]"
        );
        let job = load(folder.path(), &text).unwrap();
        // Each of the ten steps is off by the bias.
        assert_close(&[job.train_net().unwrap().metrics["test_loss"]], &[10.0 * 9.0 / 4.0], 1e-6);
        assert_eq!(
            fs::read_to_string(job.config.workspace.join("predictions.csv")).unwrap(),
            "out_0,out_1,out_2,out_3\n5,7,,\n5,,,\n5,7,9,11\n5,7,9,\n"
        );
    }
}

/// A job that writes what `layer` makes of two sequences, whose steps are `[1, 1.5]`, `[2, 1.5]`...
fn writing_steps(folder: &Path, lengths: [usize; 2], layer: &str) -> Job {
    let lines = lengths
        .iter()
        .enumerate()
        .flat_map(|(id, &length)| (1..=length).map(move |step| format!("{id} |x {step} 1.5\n")));
    fs::write(folder.join("series.ctf"), lines.collect::<String>()).unwrap();
    let source = "{ files = ['series.ctf'], streams = [{ name = 'x', dim = 2 }] }";
    let text = format!(
        "workspace = 'run'\nlength.steps = 1\npredictions = true
         data = {{ train.ctf = {source}, test.ctf = {source} }}
         net.layers = [{{ name = 'x', type = 'sequence-input', stream = 'x' }}, {{ name = 'made', {layer} }},
           {{ name = 'out', type = 'output' }}, {{ name = 'guess', type = 'linear', units = 2, sources = ['x'] }},
           {{ name = 'loss', type = 'euclidean-loss', sources = ['guess', 'x'] }}]"
    );
    load(folder, &text).unwrap()
}

#[test]
fn layers_that_rearrange_steps_keep_their_padding_or_refuse_it() {
    let written = |lengths, layer| {
        let folder = tempdir().unwrap();
        writing_steps(folder.path(), lengths, layer).train_net().map(|_| {
            let text = fs::read_to_string(folder.path().join("run/predictions.csv")).unwrap();
            text.split_once('\n').unwrap().1.to_owned()
        })
    };
    assert_eq!(written([1, 2], "type = 'top', top = 2").unwrap(), "1,0,,\n1,0,0,1\n");
    assert_eq!(
        written([1, 2], "type = 'slice', axis = 1, parts = 2, part = 0").unwrap(),
        "1,\n1,2\n"
    );

    let (half, twice) =
        ("type = 'slice', parts = 2, part = 1", "type = 'concat', sources = ['x', 'x']");
    assert_eq!(written([2, 2], half).unwrap(), "2,1.5\n2,1.5\n");
    assert_eq!(written([1, 1], twice).unwrap(), "1,1.5,1,1.5\n1,1.5,1,1.5\n");
    for layer in [half, twice] {
        assert_refused(written([2, 4], layer), &["\"made\"", "differ in length", "axis = 1"]);
    }
}
