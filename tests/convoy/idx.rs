use std::{fs, io::Write, path::Path};

use burn::data::dataloader::batcher::Batcher;
use burn_convoy::data::{ChunkSource, DataError, IdxBatcher, IdxSource};
use flate2::{Compression, write::GzEncoder};
use tempfile::tempdir;

use crate::support::{assert_refused, devices, values};

const IMAGES: &str = "train-images-idx3-ubyte";
const LABELS: &str = "train-labels-idx1-ubyte";

fn idx(code: u8, shape: &[u32], payload: &[u8]) -> Vec<u8> {
    let sizes = shape.iter().flat_map(|size| size.to_be_bytes());
    [0, 0, code, shape.len() as u8]
        .into_iter()
        .chain(sizes)
        .chain(payload.iter().copied())
        .collect()
}

fn images() -> Vec<u8> {
    idx(8, &[3, 1, 2], &[0, 1, 2, 3, 4, 255])
}

fn labels() -> Vec<u8> {
    idx(8, &[3], &[7, 0, 9])
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn open_files(files: [(&str, &[u8]); 2]) -> Result<IdxSource, DataError> {
    let folder = tempdir().unwrap();
    for (name, bytes) in files {
        fs::write(folder.path().join(name), bytes).unwrap();
    }
    IdxSource::open_split(&folder, "train")
}

fn open(images: &[u8], labels: &[u8]) -> Result<IdxSource, DataError> {
    open_files([(IMAGES, images), (LABELS, labels)])
}

#[test]
fn files_read_alike_however_they_were_saved() {
    let plain = images();
    let in_two_members = [gzip(&plain[..18]), gzip(&plain[18..])].concat();
    for (name, bytes) in [
        (IMAGES, &plain),
        ("train-images.idx3-ubyte", &plain),
        ("train-images-idx3-ubyte.gz", &gzip(&plain)),
        ("train-images-idx3-ubyte.gz", &in_two_members),
        ("train-images-idx3-ubyte.gz", &plain),
        (IMAGES, &gzip(&plain)),
    ] {
        let source = open_files([(name, bytes), (LABELS, &labels())]).unwrap();
        assert_eq!((source.records(), source.shape()), (3, &[1, 2][..]));
        for device in devices() {
            let batch = IdxBatcher::scaled(0.5).batch(source.read(1..3).unwrap(), &device);
            assert_eq!(batch.features.dims(), [2, 2]);
            assert_eq!(values(batch.features), [1.0, 1.5, 2.0, 127.5]);
            assert_eq!(values(batch.labels.float()), [0.0, 9.0]);
        }
    }
}

#[test]
fn every_number_type_is_big_endian() {
    for (code, bytes, expected) in [
        (0x09, &[0xfe][..], -2.0),
        (0x0b, &[0xff, 0x00], -256.0),
        (0x0c, &[0, 1, 0, 0], 65536.0),
        (0x0d, &[0x3f, 0xc0, 0, 0], 1.5),
        (0x0e, &[0xc0, 0x04, 0, 0, 0, 0, 0, 0], -2.5),
    ] {
        let source = open(&idx(code, &[1, 1], bytes), &idx(0x0b, &[1], &[1, 2])).unwrap();
        let record = &source.read(0..1).unwrap()[0];
        assert_eq!((record.features(), record.label()), (vec![expected], 258));
    }
}

#[test]
fn the_bundled_sample_is_the_start_of_fashion_mnist() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("examples/fashion_mnist/data");
    for (split, records, first_labels) in
        [("train", 6000, [9, 0, 0, 3, 0]), ("t10k", 1000, [9, 2, 1, 1, 6])]
    {
        let source = IdxSource::open_split(&folder, split).unwrap().require(&[28, 28], 10).unwrap();
        let labels: Vec<_> =
            source.read(0..5).unwrap().iter().map(|record| record.label()).collect();
        assert_eq!((source.records(), &labels[..]), (records, &first_labels[..]));
    }
}

#[test]
fn a_missing_file_is_named() {
    assert_refused(
        open_files([("other", &images()), (LABELS, &labels())]),
        &["cannot read", IMAGES],
    );
    assert_refused(
        open_files([(IMAGES, &images()), ("other", &labels())]),
        &["cannot read", LABELS],
    );
}

#[test]
fn a_file_cut_anywhere_is_named() {
    for whole in [images(), gzip(&images())] {
        for length in 0..whole.len() {
            assert_refused(open(&whole[..length], &labels()), &[IMAGES, "truncated"]);
        }
    }
    assert_refused(open(&images(), &labels()[..10]), &[LABELS, "truncated"]);
}

#[test]
fn a_damaged_file_is_named() {
    let mut bad_checksum = gzip(&images());
    *bad_checksum.iter_mut().nth_back(5).unwrap() ^= 1;
    let overlong = [images(), vec![0]].concat();
    let boastful = idx(8, &[u32::MAX, 1 << 20], &[1, 2, 3]);
    for (bytes, phrase) in [
        (&bad_checksum[..], "checksum"),
        (&overlong, "too long"),
        (&gzip(&overlong), "too long"),
        (&boastful, "truncated"),
        (&gzip(&boastful), "truncated"),
        (&idx(8, &[u32::MAX; 4], &[]), "damaged"),
        (&idx(8, &[3, 0], &[]), "damaged"),
        (&idx(7, &[3], &[1, 2, 3]), "not an IDX file"),
        (b"<!DOCTYPE html>", "<!DO"),
    ] {
        assert_refused(open(bytes, &labels()), &[IMAGES, phrase]);
    }
}

#[test]
fn mismatched_files_are_named() {
    assert_refused(
        open(&images(), &idx(8, &[2], &[1, 2])),
        &[IMAGES, LABELS, "2 labels", "3 records"],
    );
    assert_refused(open(&labels(), &images()), &[LABELS, "one integer for each record"]);
    let source = || open(&images(), &labels()).unwrap();
    assert_refused(source().require(&[28, 28], 10), &[IMAGES, "[1, 2]", "[28, 28]"]);
    assert_refused(source().require(&[1, 2], 9), &[LABELS, "record 2 has the label 9"]);
}

#[test]
fn a_file_that_shrinks_while_open_is_named() {
    let folder = tempdir().unwrap();
    let paths = [IMAGES, LABELS].map(|name| folder.path().join(name));
    fs::write(&paths[0], images()).unwrap();
    fs::write(&paths[1], labels()).unwrap();
    let source = IdxSource::open(&paths[0], &paths[1]).unwrap();
    fs::write(&paths[0], &images()[..18]).unwrap();
    assert_refused(source.read(0..3), &[IMAGES, "truncated"]);
}
