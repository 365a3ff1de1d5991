//! Worker 3 of four goes wrong at its seventh step.

use std::{thread, time::Duration};

use burn::{optim::GradientsParams, prelude::*, train::TrainStep};
use burn_convoy::{
    optim::Rule,
    train::{LocalSgdConfig, SyncMethod, TrainError},
};

use crate::{support::*, training::*, transports::*};

/// `mishap` gets the gradients of that step. If it gives none, its worker returns.
pub fn run(
    config: LocalSgdConfig,
    mishap: impl Fn(&Net, GradientsParams) -> Option<GradientsParams> + Sync,
) -> Result<Vec<()>, TrainError> {
    let device = &devices()[0];
    config.run(Net::new(0, device), updater(Rule::adam()), |mut model, optimizer| {
        for step in 0..1000 {
            let mut grads = Some(model.step(batch(&[step], device)).grads);
            if (optimizer.worker(), step) == (3, 7) {
                grads = grads.and_then(|grads| mishap(&model, grads));
            }
            let Some(grads) = grads else { return Ok(()) };
            model = optimizer.step(0.01, model, grads, 1)?;
        }
        panic!("worker {} went on alone", optimizer.worker())
    })
}

#[test]
fn a_panic_ends_all_with_its_message() {
    fails_on_every_transport(4, &["worker 3 panicked: cursed batch"], |threads| {
        run(local_sgd(threads, 4), |_, _| panic!("cursed batch"))
    });
}

#[test]
fn a_worker_that_returns_early_ends_the_others() {
    fails_on_every_transport(4, &["3 returned while others were still syncing"], |threads| {
        run(local_sgd(threads, 4), |_, _| None)
    });
}

#[test]
fn a_worker_that_stalls_for_good_is_named_and_given_up_on() {
    let stall = |_: &Net, _| loop {
        thread::park();
    };
    let config = |threads| local_sgd(threads, 4).with_deadline(Duration::from_secs(4));
    fails_on_every_transport(4, &["still waiting for", "[3] after", "have stalled"], |threads| {
        run(config(threads), stall)
    });
}

pub fn poison(model: &Net, mut grads: GradientsParams) -> Option<GradientsParams> {
    let weight = &model.output.weight;
    grads.register(weight.id, Tensor::<2>::full(weight.dims(), f32::NAN, &weight.device().inner()));
    Some(grads)
}

#[test]
fn a_weight_that_is_not_finite_stops_all_at_the_next_sync() {
    let config = |threads| local_sgd(threads, 4).with_method(SyncMethod::diloco());
    fails_on_every_transport(
        4,
        &["worker 3 has a value that is not finite in `output.weight`"],
        |threads| run(config(threads), poison),
    );
}

#[test]
fn a_gradient_that_is_not_finite_reaches_nobody() {
    let config = |threads| local_sgd(threads, 4).with_method(SyncMethod::AllReduce);
    fails_on_every_transport(
        4,
        &["worker 3 has a value that is not finite in `output.weight`"],
        |threads| run(config(threads), poison),
    );
}

#[test]
fn nothing_that_is_not_finite_reaches_a_checkpoint() {
    let device = &devices()[0];
    // The first overflows the weights. The second overflows only Adam's squares.
    for (rule, gain, phrase) in [
        (Rule::sgd(), 1e30, "not finite in `hidden.weight`"),
        (Rule::adam(), 1e12, "optimizer state of"),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let model = Net { gain: Tensor::full([1, 1], gain, device), ..Net::new(0, device) };
        let setup = training(&folder, loader(8, 4), 2)
            .metrics((burn::train::metric::LossMetric::new(),))
            .with_default_checkpointers();
        assert_refused(local_sgd(1, 16).launch(setup, model, updater(rule), 0.01), &[phrase]);
        assert!(!folder.path().join("checkpoint/model-1.bpk").exists());
    }
}

#[cfg(not(feature = "mpi"))]
#[test]
fn ranks_that_cannot_reach_each_other_do_not_train_alone() {
    if let Some(remedy) = argument() {
        return assert_refused(burn_convoy::Process::current(), &["would train alone", &remedy]);
    }
    again(&["OMPI_COMM_WORLD_SIZE=2"], "one of several MPI ranks").unwrap();
    again(&["SLURM_STEP_NUM_TASKS=2"], "--mpi=pmix").unwrap();
}

#[test]
fn workers_that_make_different_calls_are_told_so() {
    fails_on_every_transport(2, &["is out of step"], |threads| {
        local_sgd(threads, 4).run(
            Net::new(0, &devices()[0]),
            updater(Rule::sgd()),
            |model, optimizer| {
                if optimizer.worker() == 1 {
                    optimizer.sum(1.0)?;
                }
                Ok(optimizer.finish_epoch(model, || 0.1)?)
            },
        )
    });
}
