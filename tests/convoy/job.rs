//! The job driver, on a user's model.

use std::{fs, path::Path};

use burn::{prelude::*, train::TrainStep};
use burn_convoy::{
    data::SequenceBatch,
    job::{Data, Job, JobConfig, JobError, Length, Outcome, load_matching, write_csv},
    optim::{Rule, UpdaterConfig, WeightAverage},
    train::Every,
    weights_hash,
};
use serde_json::{Value, json};
use tempfile::tempdir;

use crate::{
    checkpoint::{rewind, steps},
    support::*,
    training::*,
    transports::*,
};

pub fn load(folder: &Path, text: &str) -> Result<Job, JobError> {
    on_first_rank(|| fs::write(folder.join("job.toml"), text).unwrap());
    Job::load(folder.join("job.toml"))
}

fn data(records: usize) -> Data<Batch> {
    Data { train: loader(records, 4), validation: Some(loader(21, 4)), test: Some(loader(13, 4)) }
}

fn net() -> Net {
    Net::new(0, &devices()[0])
}

fn loss(model: &Net, records: usize) -> f64 {
    let model = model.valid();
    model.forward(batch(&(0..records).collect::<Vec<_>>(), &model.devices()[0])).loss.into_scalar()
}

fn events(workspace: &Path, split: &str) -> Vec<u64> {
    let lines = fs::read_to_string(workspace.join("metrics.jsonl")).unwrap();
    let entries = lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    entries
        .filter(|entry| entry["split"] == split)
        .map(|entry| entry["step"].as_u64().unwrap())
        .collect()
}

#[test]
fn a_job_is_the_loop_that_it_describes() {
    on_every_transport(2, |threads| {
        in_shared_folder(|folder| {
            let text = format!(
                r#"
                workspace = "run"
                length.steps = 13
                display = {{ steps = 4, after = 2 }}
                validate = {{ steps = 3, epochs = 2 }}
                checkpoint.steps = 6
                updater = {{ rule.sgd.momentum = 0.9, l2 = 0.1 }}
                schedule = {{ rate = 0.02, curve.staircase = {{ factor = 0.5, period = 1 }}, clock = "epochs" }}
                groups = [{{ paths = ["output"], rate_scale = 2, decay_scale = 0 }}]
                sync = {{ workers = {threads}, method = "all-reduce", deadline = 60 }}
                "#
            );
            let outcome = load(folder, &text).unwrap().train(net(), &data(40)).unwrap();

            let rule = UpdaterConfig::new(Rule::sgd_with_momentum(0.9));
            let (mut hidden, mut output) =
                (rule.clone().with_l2(0.1).init().unwrap(), rule.init().unwrap());
            let (mut model, whole) = (
                net(),
                burn::data::dataloader::DataLoader::to_device(&*loader(40, 8), &devices()[0]),
            );
            for (step, batch) in (0..3).flat_map(|_| whole.iter()).take(13).enumerate() {
                let (batch, rate) = (batch.unwrap(), 0.02 / f64::from(1 << (step / 5)));
                let [first, second] = [batch.clone(), batch].map(|batch| model.step(batch).grads);
                model.hidden = hidden.step(rate, model.hidden, first);
                model.output = output.step(2.0 * rate, model.output, second);
            }
            assert_close(&weights(&outcome.model), &weights(&model), 1e-5);
            assert_close(
                &[outcome.metrics["validation_loss"], outcome.metrics["test_loss"]],
                &[loss(&model, 21), loss(&model, 13)],
                1e-5,
            );
            assert_eq!((outcome.steps, outcome.samples_seen, outcome.is_finished), (13, 104, true));

            on_first_rank(|| {
                let workspace = folder.join("run");
                assert_eq!(
                    [events(&workspace, "train"), events(&workspace, "validation")],
                    [vec![2, 6, 10, 13], vec![3, 6, 9, 10, 12]]
                );
                assert_eq!(steps(&workspace), [12, 13]);
                assert_eq!(
                    weights_hash(&net().load_file(workspace.join("model.bpk"))),
                    weights_hash(&outcome.model)
                );
                assert!(
                    fs::read_to_string(workspace.join("curves.svg"))
                        .unwrap()
                        .contains("validation")
                );
                assert_eq!(fs::read_dir(workspace.join("logs")).unwrap().count(), 2 / threads);
            });
        })
    });
}

const EVERYTHING: &str = r#"
workspace = "run"
length.epochs = 2
validate.steps = 2
checkpoint.steps = 1
keep = 100
predictions = true

[updater]
rule.adamw.beta_1 = 0.8
average.ema = { decay = 0.9, warm_up = 3 }

[sync]
workers = 2
method = "diloco"
period.steps = 3

[batch_norm]
passes = "single"
"#;

fn train_everything(job: &Job) -> Outcome<Net> {
    job.train(Net::normalized(0, &devices()[0]), &data(40)).unwrap()
}

#[test]
fn a_job_resumes_extends_and_leaves_a_finished_run_alone() {
    let folder = tempdir().unwrap();
    let (mut job, workspace) =
        (load(folder.path(), EVERYTHING).unwrap(), folder.path().join("run"));
    let unbroken = train_everything(&job);
    let read = |name: &str| fs::read(workspace.join(name)).unwrap();
    let (model, validations) = (read("model.bpk"), events(&workspace, "validation"));
    assert_statistics(unbroken.averaged.unwrap().norm.as_ref().unwrap(), &input_statistics(0..40));
    for step in [10, 7, 5, 1] {
        rewind(&workspace, step);
        // A kill may cut a line within a character.
        fs::write(workspace.join("metrics.jsonl"), [read("metrics.jsonl"), vec![0xc3]].concat())
            .unwrap();
        let resumed = train_everything(&job);
        assert_eq!((resumed.resumed.step, &resumed.metrics), (step, &unbroken.metrics));
        assert_eq!(
            (read("model.bpk"), events(&workspace, "validation")),
            (model.clone(), validations.clone())
        );
    }

    // Stopping in mid-round, validating and saving are not felt.
    (job.config.workspace, job.config.validate, job.config.checkpoint) =
        (folder.path().join("other"), Every::default(), Every::default());
    job.config.length = Length::Steps(7);
    let shorter = train_everything(&job).metrics;
    assert_ne!(shorter, unbroken.metrics);
    assert_eq!(train_everything(&job).metrics, shorter, "the open round is closed again");
    job.config.length = Length::Epochs(2);
    assert_eq!(train_everything(&job).metrics, unbroken.metrics);
    let earlier = job.config.workspace.join("model.earlier-1.bpk");
    assert_eq!(
        job.test(Net::normalized(0, &devices()[0]), &data(40), Some(&earlier)).unwrap()["test_loss"],
        shorter["test_loss"]
    );
}

#[test]
fn between_elastic_rounds_the_common_model_is_the_mean_of_all_replicas() {
    let folder = tempdir().unwrap();
    let text = "workspace = 'run'\nlength.steps = 2\nvalidate.steps = 2\nschedule.rate = 0.1
        sync = { workers = 2, method = 'elastic', period.steps = 2 }";
    load(folder.path(), text).unwrap().train(net(), &data(40)).unwrap();
    let checkpoint = folder.path().join("run/checkpoints/step-2");
    let [first, second] = [0, 1].map(|worker| {
        weights(&net().load_file(checkpoint.join(format!("worker-{worker}.model.bpk"))))
    });
    assert_ne!(first, second);
    let mean =
        with_weights(net(), first.iter().zip(second).map(|(first, second)| (first + second) / 2.0));

    assert_close(&weights(&load_matching(net(), &[checkpoint]).unwrap().0), &weights(&mean), 1e-6);
    let lines = fs::read_to_string(folder.path().join("run/metrics.jsonl")).unwrap();
    let entry: Value =
        serde_json::from_str(lines.lines().find(|line| line.contains("validation")).unwrap())
            .unwrap();
    assert_close(&[entry["metrics"]["loss"].as_f64().unwrap()], &[loss(&mean, 21)], 1e-5);
}

#[test]
fn a_job_counts_what_it_is_told_to() {
    let folder = tempdir().unwrap();
    let text = "workspace = 'run'\nlength.epochs = 1\nsync = { workers = 2, period.samples = 56 }";
    let tokens = |batch: &Batch| 7 * batch.inputs.dims()[0];
    let outcome =
        load(folder.path(), text).unwrap().train_counting(net(), &data(32), tokens).unwrap();
    // Two rounds, and the end of the epoch.
    assert_eq!((outcome.samples_seen, outcome.statistics[0].syncs), (7 * 32, 3));
}

#[test]
fn an_average_has_the_defaults_of_its_constructor() {
    for (average, expected) in
        [("ema.decay", WeightAverage::ema(0.5)), ("window.fraction", WeightAverage::window(0.5))]
    {
        let folder = tempdir().unwrap();
        let text = format!("workspace = 'run'\nlength.steps = 1\nupdater.average.{average} = 0.5");
        load(folder.path(), &text).unwrap().train(net(), &data(8)).unwrap();
        let resolved = Job::load(folder.path().join("run/resolved.toml")).unwrap();
        assert_eq!(resolved.config.updater.average, Some(expected));
    }
}

#[test]
fn the_resolved_file_is_the_same_job() {
    let folder = tempdir().unwrap();
    for method in [
        "\"elastic\"",
        "{ block-momentum.form = \"cntk\" }",
        "{ servers.preset = \"hogwild\" }",
        "{ outer = { rule = \"adam\", rate = 0.1 } }",
    ] {
        let mut job = load(
            folder.path(),
            &EVERYTHING.replace("\"diloco\"", method).replace("adamw.beta_1", "sgd.momentum"),
        )
        .unwrap();
        let workspace = tempdir().unwrap();
        job.config.workspace = workspace.path().into();
        train_everything(&job);
        assert_eq!(
            json!(Job::load(workspace.path().join("resolved.toml")).unwrap().config),
            json!(job.config)
        );
    }
}

#[test]
fn saved_weights_are_tested_and_their_outputs_written() {
    let folder = tempdir().unwrap();
    let (job, workspace) = (load(folder.path(), EVERYTHING).unwrap(), folder.path().join("run"));
    let (trained, fresh) = (train_everything(&job), || Net::normalized(1, &devices()[0]));
    assert_eq!(
        job.test(fresh(), &data(40), None).unwrap()["test_loss"],
        trained.metrics["test_loss"]
    );
    assert_refused(job.test(net(), &data(40), None), &["model.bpk", "norm.gamma"]);

    // In mid-round, a checkpoint stands for the mean that was validated.
    let lines = fs::read_to_string(workspace.join("metrics.jsonl")).unwrap();
    let at_two: Value = serde_json::from_str(lines.lines().next().unwrap()).unwrap();
    let tested = job.test(fresh(), &data(40), Some(&workspace.join("checkpoints/step-2"))).unwrap();
    assert_close(
        &[tested["validation_loss"]],
        &[at_two["metrics"]["loss"].as_f64().unwrap()],
        1e-5,
    );
    let predictions = fs::read_to_string(workspace.join("predictions.csv")).unwrap();
    let rows = predictions
        .strip_prefix("target,prediction\n")
        .unwrap()
        .lines()
        .map(|row| row.split_once(',').unwrap());
    let squares = rows.map(|(target, guess)| {
        (target.parse::<f64>().unwrap() - guess.parse::<f64>().unwrap()).powi(2)
    });
    assert_close(&[squares.sum::<f64>() / 13.0], &[tested["test_loss"]], 1e-5);

    let file = folder.path().join("features.csv");
    write_csv(&file, &trained.model, &*loader(1, 1), |_, batch| {
        vec![("=a,\"b".into(), batch.inputs.narrow(1, 0, 2))]
    })
    .unwrap();
    assert_eq!(
        fs::read_to_string(file).unwrap(),
        format!("\"'=a,\"\"b_0\",\"'=a,\"\"b_1\"\n{},{}\n", input(0)[0], input(0)[1])
    );
}

#[test]
fn pretrained_weights_are_matched_by_name() {
    let (folder, device) = (tempdir().unwrap(), &devices()[0]);
    let donor = Net {
        output: burn::nn::LinearConfig::new(HIDDEN, 2).with_bias(false).init(device),
        ..Net::normalized(5, device)
    };
    donor.clone().save_file(folder.path().join("donor.bpk")).unwrap();
    donor.hidden.clone().save_file(folder.path().join("alien.bpk")).unwrap();
    let job = |file| {
        load(
            folder.path(),
            &format!(
                "workspace = 'run'\nlength.steps = 1\nschedule.rate = 0\npretrained = ['{file}']"
            ),
        )
        .unwrap()
    };
    assert_refused(
        job("alien.bpk").train(net(), &data(8)),
        &["alien.bpk", "none of its tensors fits"],
    );

    let Outcome { model, pretrained, .. } = job("donor.bpk").train(net(), &data(8)).unwrap();
    assert_eq!(
        (weights(&model.hidden), weights(&model.output)),
        (weights(&donor.hidden), weights(&net().output))
    );
    let matching = pretrained.unwrap();
    assert_eq!([matching.missing, matching.misshapen], [["output.bias"], ["output.weight"]]);
    assert_eq!((matching.loaded.len(), matching.unused.len()), (2, 4));
}

#[test]
fn a_job_opens_its_files() {
    let folder = tempdir().unwrap();
    let rows = (0..30).map(|id| {
        format!(
            "{},{},{},{}\n",
            input(id).iter().sum::<f32>().sin(),
            input(id)[0],
            input(id)[1],
            input(id)[2]
        )
    });
    fs::create_dir(folder.path().join("files")).unwrap();
    fs::write(folder.path().join("files/all.csv"), rows.collect::<String>()).unwrap();
    let text = "\u{feff}workspace = 'run'\r\nlength.epochs = 1\r\ndevices = ['cpu']\r\n[data]\r\nfolder = 'files'\r\nglobal_batch_size = 8\r\n\
                train.csv.files = ['all.csv']\r\ntest.csv.files = ['all.csv']";
    let open = |job: &Job| {
        job.data(|records, device| {
            let batch = SequenceBatch::new(records, device);
            Ok(Batch { inputs: batch.rows("features")?, targets: batch.rows("label")? })
        })
    };
    let job = load(folder.path(), text).unwrap();
    let outcome = job.train(net(), &open(&job).unwrap()).unwrap();
    assert_eq!(outcome.steps, 4);
    assert_close(&[outcome.metrics["test_loss"]], &[loss(&outcome.model, 30)], 1e-5);
    assert_refused(
        open(
            &load(folder.path(), &text.replace("test.csv.files = ['all", "test.csv.files = ['no"))
                .unwrap(),
        ),
        &["line 8", "no.csv"],
    );
}

#[test]
fn a_bad_job_is_refused_with_its_line_before_any_work() {
    let folder = tempdir().unwrap();
    for (addition, line, phrase) in [
        ("sead = 1", 3, "unknown field `sead`, expected one of `workspace`"),
        ("[updater]\nl2 = 0.1\nl3 = 0.1", 5, "unknown field `l3`"),
        ("[updater]\nrule = 'adamx'", 4, "`adamw`"),
        ("[updater.rule.adam]\nbeta_1 = 0.5\nbeta_3 = 1", 5, "unknown field `beta_3`"),
        ("[updater.rule.adam]\nbeta_1 = 0.5\nbeta_2 = 1", 5, "beta_2 is 1"),
        ("[updater]\nrule.adam = {}\nrule.sgd = {}", 4, "keep one"),
        ("[updater]\nl2 = 'high'", 4, "expected f64"),
        ("[sync]\nworkers = 0", 4, "from 1 to 1024"),
        (
            "[sync]\nworkers = 4\n[sync.method.servers]\npreset = 'downpour'\nworker_groups = 3",
            7,
            "divides the 4",
        ),
        ("[sync]\nmethod.diloco.speed = 1", 4, "unknown field `speed`"),
        ("keep = 1\nvalidate.steps = 0", 4, "steps is 0"),
        ("devices = ['abacus']", 3, "is no device"),
        ("[[groups]]\npaths = ['hid']", 4, "paths are like \"hidden.bias\""),
        (
            "[data]\ntrain.ctf = { files = [], streams = [{ name = 'a' }] }",
            4,
            "missing field `dim`",
        ),
    ] {
        let trained =
            load(folder.path(), &format!("workspace = 'run'\nlength.epochs = 1\n{addition}"))
                .and_then(|job| job.train(net(), &data(8)));
        assert_refused(trained, &[&format!("job.toml, line {line}: "), phrase]);
    }
    assert!(!folder.path().join("run").exists());
    assert_refused(JobConfig::new("run", Length::Epochs(0)).init(), &["length is 0"]);
}

#[test]
#[cfg(unix)]
fn a_signal_saves_and_stops_and_afterwards_ends_the_process_as_ever() {
    use signal_hook::{consts::*, low_level::raise};

    let job = |workspace: &Path| {
        let mut config = JobConfig::new(workspace, Length::Epochs(2));
        config.sync = local_sgd(2, 4);
        config.init().unwrap()
    };
    let batch_size = |signal| if signal == SIGUSR1 { 40 } else { 4 };
    if let Some(argument) = argument() {
        let (signal, workspace) = argument
            .split_once(' ')
            .map(|(signal, path)| (signal.parse().unwrap(), Path::new(path)))
            .unwrap();
        // With SIGUSR1 the epoch is one step, so its validation is left for later.
        let train = watched_loader(80, batch_size(signal), move |ids| {
            if ids.contains(&7) {
                raise(signal).unwrap()
            }
        });
        assert!(!job(workspace).train(net(), &Data { train, ..data(80) }).unwrap().is_finished);
        return raise(SIGTERM).unwrap();
    }

    for signal in [SIGINT, SIGTERM, SIGUSR1] {
        let data = || Data { train: loader(80, batch_size(signal)), ..data(80) };
        let (workspace, unbroken) =
            (tempdir().unwrap(), job(tempdir().unwrap().path()).train(net(), &data()).unwrap());
        let printed = again(&[], &format!("{signal} {}", workspace.path().display())).unwrap_err();
        assert!(
            printed.contains("saved and stopped") && !printed.contains("test result"),
            "{printed}"
        );
        assert!(!workspace.path().join("model.bpk").exists());
        let resumed = job(workspace.path()).train(net(), &data()).unwrap();
        assert_eq!(events(workspace.path(), "validation").len(), 2);
        assert_eq!((resumed.resumed.step > 0, resumed.metrics), (true, unbroken.metrics));
    }
}
