use proptest::prelude::*;

use super::*;

const RECORDS: usize = 600;

fn samples(ids: &[usize]) -> usize {
    ids.iter().copied().map(length).sum()
}

fn loader(config: BlockRandomizerConfig, size: impl Into<BatchSize>) -> Loader {
    config.init(Blocks(vec![RECORDS / 100; 100])).unwrap().loader(AsIs, size).unwrap()
}

proptest! {
    #![proptest_config(seeded(48))]

    #[test]
    fn a_global_cap_fills_steps_greedily_for_any_number_of_workers(seed: u64, cap in 8..200_usize, workers in 2..8_usize) {
        let order = epoch(&*loader(config(seed, 64), 1)).concat();
        let mut expected: Vec<Vec<usize>> = Vec::new();
        for id in order {
            match expected.last_mut().filter(|step| samples(step) + length(id) <= cap) {
                Some(step) => step.push(id),
                None => expected.push(vec![id]),
            }
        }
        let loader = loader(config(seed, 64), BatchSize::global(cap, Unit::Samples));
        prop_assert_eq!(sorted(step_ids(&loader, workers).concat()), all(RECORDS));
        // A worker has no batch for a step with too few sequences, so steps line up only without those.
        if expected[..expected.len() - 1].iter().all(|step| step.len() >= workers) {
            prop_assert_eq!(step_ids(&loader, workers), expected.iter().cloned().map(sorted).collect::<Vec<_>>());
        }
        prop_assert_eq!(epoch(&*loader), expected);
    }

    #[test]
    fn no_batch_passes_the_cap_of_its_worker(seed: u64, cap in 1..60_usize, global in 8..300_usize, workers in 1..8_usize) {
        let loader = loader(config(seed, 64), BatchSize::per_worker(cap, Unit::Samples).with_global(Some(global)));
        let batches = steps(&loader, workers).concat();
        prop_assert!(batches.iter().all(|batch| batch.len() == 1 || samples(batch) <= cap.min(global)));
        prop_assert_eq!(sorted(batches.concat()), all(RECORDS));
    }

    #[test]
    fn a_sequence_belongs_to_the_epoch_of_its_first_sample(size in 1..4000_usize, number in 0..3_usize) {
        let timeline = epoch(&*loader(config(3, 8).with_epoch_size(EpochSize::Sweeps(5)), 1)).concat();
        let starts = timeline.iter().scan(0, |before, &id| Some((std::mem::replace(before, *before + length(id)), id)));
        let expected: Vec<_> = starts.filter(|(start, _)| start / size == number).map(|(_, id)| id).collect();
        let loader = loader(config(3, 8).with_epoch_size(EpochSize::Samples(size)), 5);
        loader.set_epoch(number);
        prop_assert_eq!(epoch(&*loader).concat(), expected);
    }
}

#[test]
fn workers_get_about_equally_many_samples() {
    let steps = steps(&loader(config(0, 64), BatchSize::global(400, Unit::Samples)), 4);
    for step in steps {
        let fair = samples(&step.concat()) / 4;
        assert!(step.iter().all(|batch| samples(batch).abs_diff(fair) <= 11));
    }
}

#[test]
fn progress_is_complete_exactly_at_the_last_batch() {
    let share =
        loader(config(0, 64), BatchSize::per_worker(30, Unit::Samples)).share(1, 3).unwrap();
    let (mut epoch, mut completions) = (share.iter(), Vec::new());
    while epoch.next().is_some() {
        completions.push(epoch.progress().is_completed());
    }
    assert_eq!(completions.iter().position(|&done| done), Some(completions.len() - 1));
}
