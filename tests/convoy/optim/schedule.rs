use burn::{
    data::dataloader::DataLoader,
    optim::lr_scheduler::{
        LrScheduler, exponential::ExponentialLrSchedulerConfig, linear::LinearLrSchedulerConfig,
        step::StepLrSchedulerConfig,
    },
};

use super::*;

fn rates(curve: Curve, clock: Clock) -> Vec<f64> {
    let mut schedule = ScheduleConfig::new(1.0, curve).with_clock(clock).init().unwrap();
    (0..5).map(|_| schedule.step()).collect()
}

#[test]
fn by_samples_the_batch_at_hand_counts() {
    for (curve, expected) in [
        (
            Curve::Inverse { gamma: 0.1, power: 2.0 },
            [2.0, 3.0, 4.0, 5.0, 6.0].map(|base: f64| base.powi(-2)),
        ),
        (Curve::Polynomial { end: 40.0, power: 2.0 }, [0.5625, 0.25, 0.0625, 0.0, 0.0]),
        (Curve::Exponential { factor: 0.25, period: 20.0 }, [0.5, 0.25, 0.125, 0.0625, 0.03125]),
        (Curve::Staircase { factor: 0.25, period: 20.0 }, [1.0, 0.25, 0.25, 0.0625, 0.0625]),
        (Curve::Linear { final_rate: 0.2, end: 40.0 }, [0.8, 0.6, 0.4, 0.2, 0.2]),
        (Curve::Piecewise(vec![(11, 0.5), (40, 0.1)]), [1.0, 0.5, 0.5, 0.1, 0.1]),
    ] {
        assert_close(&rates(curve, Clock::Samples { per_step: 10 }), &expected, 1e-12);
    }
    assert_eq!(
        rates(Curve::Piecewise(vec![(1, 0.5)]), Clock::Epochs { steps: 3 }),
        [1.0, 1.0, 1.0, 0.5, 0.5]
    );
}

#[test]
fn by_steps_they_are_burns_where_burn_has_them() {
    for (curve, burn) in [
        (
            Curve::Exponential { factor: 0.81, period: 2.0 },
            ExponentialLrSchedulerConfig::new(1.0, 0.9).init(),
        ),
        (Curve::Staircase { factor: 0.1, period: 2.0 }, StepLrSchedulerConfig::new(1.0, 2).init()),
        (
            Curve::Linear { final_rate: 0.1, end: 3.0 },
            LinearLrSchedulerConfig::new(1.0, 0.1, 3).init(),
        ),
    ] {
        let mut burn = burn.unwrap();
        assert_close(&rates(curve, Clock::Steps), &[(); 5].map(|()| burn.step().base()), 1e-12);
    }
}

#[test]
fn it_counts_uneven_batches_and_resumes() {
    let config = ScheduleConfig::new(0.0, Curve::Linear { final_rate: 1024.0, end: 1024.0 })
        .with_clock(Clock::Samples { per_step: 4 });
    let (mut first, mut second) = (config.init().unwrap(), config.init().unwrap());
    assert_eq!([first.step_with(7), first.step_with(2)], [7.0, 9.0]);
    second.load_record(first.to_record());
    assert_eq!(second.step(), 13.0);

    let data = loader(15, 2);
    let (mut following, share) =
        (config.init().unwrap().following(&data), data.share(1, 3).unwrap());
    let seen: Vec<_> = (0..2).flat_map(|_| share.iter()).map(|_batch| following.step()).collect();
    assert_eq!(seen, [6.0, 12.0, 15.0, 21.0, 27.0, 30.0]);

    // Resumed with a new loader, which Burn cuts into slices.
    let data = loader(15, 2);
    let mut resumed = config.init().unwrap().following(&data);
    resumed.load_record(following.to_record());
    let _batches = [data.slice(0, 8), data.slice(8, 15)].map(|slice| slice.iter().next());
    assert_eq!(resumed.step(), 34.0);
}

#[test]
fn settings_out_of_range_are_refused() {
    let config = |curve| ScheduleConfig::new(1.0, curve);
    assert_refused(config(Curve::Staircase { factor: 0.5, period: 0.0 }).init(), &["period"]);
    assert_refused(config(Curve::Piecewise(vec![(5, 0.5), (5, 0.1)])).init(), &["next piece"]);
    assert_refused(
        config(Curve::Piecewise(Vec::new())).with_clock(Clock::Epochs { steps: 0 }).init(),
        &["steps"],
    );
}
