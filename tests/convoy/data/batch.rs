use std::collections::HashSet;

use super::*;
use crate::support::{assert_close, assert_refused, devices, values};

/// Sequences of two samples and of one.
fn uneven() -> Vec<Sequence> {
    let mut builder = SequenceBuilder::new([
        Stream::new("frames", StreamKind::Dense, [2]),
        Stream::new("words", StreamKind::Sparse, [3]),
        Stream::new("counts", StreamKind::Sparse, [3]),
    ]);
    builder.dense("frames", &[1.0, 2.0, 3.0, 4.0]).unwrap();
    builder.sparse("words", &[(2, 1.0)]).unwrap();
    builder.sparse("words", &[(1, 1.0)]).unwrap();
    builder.sparse("counts", &[(0, 5.0), (2, 6.0)]).unwrap();
    builder.end_sequence(None);
    builder.dense("frames", &[5.0, 6.0]).unwrap();
    builder.sparse("words", &[(2, 1.0)]).unwrap();
    builder.sparse("counts", &[(1, 7.0)]).unwrap();
    builder.end_sequence(None);
    builder.finish().iter().flatten().cloned().collect()
}

#[test]
fn short_sequences_are_padded_and_masked() {
    for device in devices() {
        let batch = SequenceBatcher.batch(uneven(), &device);
        let frames = batch.floats("frames").unwrap();
        assert_eq!(frames.dims(), [2, 2, 2]);
        assert_eq!(values(frames), [1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 0.0, 0.0]);
        assert_eq!(values(batch.padding_mask("frames").unwrap().float()), [0.0, 0.0, 0.0, 1.0]);
        assert_eq!(values(batch.ids("words").unwrap().float()), [2.0, 1.0, 2.0, 0.0]);
        assert_eq!(values(batch.rows("counts").unwrap()), [5.0, 0.0, 6.0, 0.0, 7.0, 0.0]);
        let counts = batch.sparse("counts").unwrap();
        assert_eq!(values(counts.indices.float()), [0.0, 2.0, 1.0, 0.0]);
        assert_eq!(values(counts.values), [5.0, 6.0, 7.0, 0.0]);
    }
}

#[test]
fn a_stream_is_refused_in_a_form_that_it_does_not_have() {
    let batch = SequenceBatch::new(uneven(), &devices()[0]);
    assert_refused(batch.floats("frame"), &["\"frame\"", "\"frames\""]);
    assert_refused(batch.rows("frames"), &["padding_mask"]);
    assert_refused(batch.labels("words"), &["use `ids`"]);
    assert_refused(batch.ids("counts"), &["one-hot"]);
    assert_refused(batch.sparse("frames"), &["not sparse"]);
    assert_refused(batch.images("frames", &ImageTransform::new()), &["frames"]);
}

/// Four images of 2 by 3 pixels, which count from 0 to 23, each as one batch.
fn transformed(transform: ImageTransform) -> Arc<BlockLoader<Vec<f64>>> {
    let source = FileSource::npy([("image", fixture("u1.npy"))]).unwrap();
    let batch = move |images, device: &Device| {
        Ok(values(SequenceBatch::new(images, device).images("image", &transform)?))
    };
    BlockRandomizerConfig::unshuffled().init(source).unwrap().loader_with(1, batch).unwrap()
}

#[test]
fn images_are_normalised_by_channel_and_put_channels_first() {
    let mut builder = SequenceBuilder::new([Stream::new("image", StreamKind::Dense, [1, 2, 3])]);
    builder.dense("image", &[0.0, 51.0, 255.0, 255.0, 102.0, 0.0]).unwrap();
    builder.end_sequence(None);
    let batch =
        SequenceBatch::new(builder.finish().iter().flatten().cloned().collect(), &devices()[0]);
    let transform = ImageTransform::new().with_mean(vec![0.5, 0.0, 1.0]).with_std(vec![0.5]);
    let images = batch.images("image", &transform).unwrap();
    assert_eq!(images.dims(), [1, 3, 1, 2]);
    assert_close(&values(images), &[-1.0, 1.0, 0.4, 0.8, 0.0, -2.0], 1e-6);
    assert_refused(
        batch.images("image", &transform.with_crop(Some(Crop::Center([2, 2])))),
        &["cannot pad"],
    );
}

#[test]
fn random_crops_and_mirrors_cover_all_choices_and_repeat_after_a_resume() {
    let transform = ImageTransform::new()
        .with_scale(1.0)
        .with_crop(Some(Crop::Random([1, 2])))
        .with_mirror(true);
    let loader = transformed(transform.clone());
    let epochs: Vec<_> = (0..100).map(|_| epoch(&*loader)).collect();
    let crops: HashSet<_> =
        epochs.iter().map(|images| [images[0][0] as u8, images[0][1] as u8]).collect();
    assert_eq!(crops, [[0, 1], [1, 2], [3, 4], [4, 5], [1, 0], [2, 1], [4, 3], [5, 4]].into());

    let resumed = transformed(transform.clone());
    loader.set_epoch(7);
    loader.iter().next();
    resumed.load_state(&loader.state()).unwrap();
    assert_eq!(epoch(&*resumed), epochs[7][1..]);

    let padded = transform.with_padding(1).with_crop(Some(Crop::Random([2, 5]))).for_evaluation();
    assert_eq!(
        epoch(&*transformed(padded))[1],
        [0.0, 6.0, 7.0, 8.0, 0.0, 0.0, 9.0, 10.0, 11.0, 0.0]
    );
}
