use super::*;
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

fn open_files(
    files: [(&str, &[u8]); 2],
    shape: &[usize],
    classes: usize,
) -> Outcome<Vec<Sequence>> {
    let folder = Folder::new();
    for (name, bytes) in files {
        folder.write(name, bytes);
    }
    read(FileSource::mnist(folder.path(), "train", shape, classes)?)
}

fn open(images: &[u8], labels: &[u8]) -> Outcome<Vec<Sequence>> {
    open_files([(IMAGES, images), (LABELS, labels)], &[1, 2], 300)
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
        let records = open_files([(name, bytes), (LABELS, &labels())], &[1, 2], 10).unwrap();
        for device in devices() {
            let batch = SequenceBatch::new(records[1..].into(), &device);
            assert_eq!(batch.rows("features").unwrap().dims(), [2, 2]);
            assert_eq!(values(batch.rows("features").unwrap()), [2.0, 3.0, 4.0, 255.0]);
            assert_eq!(values(batch.labels("label").unwrap().float()), [0.0, 9.0]);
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
        let records =
            open(&idx(code, &[1, 1, 2], &bytes.repeat(2)), &idx(0x0b, &[1], &[1, 2])).unwrap();
        assert_eq!(column(&records, "features"), [[expected; 2]]);
        assert_eq!(column(&records, "label"), [[258.0]]);
    }
}

#[test]
fn the_bundled_sample_is_the_start_of_fashion_mnist() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("examples/fashion_mnist/data");
    for (split, records, first_labels) in
        [("train", 6000, [9, 0, 0, 3, 0]), ("t10k", 1000, [9, 2, 1, 1, 6])]
    {
        let labels = column(
            &read(FileSource::mnist(&folder, split, &[28, 28], 10).unwrap()).unwrap(),
            "label",
        );
        assert_eq!(
            (labels.len(), labels[..5].concat()),
            (records, first_labels.map(f64::from).into())
        );
    }
}

#[test]
fn a_missing_file_is_named() {
    assert_refused(
        open_files([("other", &images()), (LABELS, &labels())], &[1, 2], 10),
        &["cannot read", IMAGES],
    );
    assert_refused(
        open_files([(IMAGES, &images()), ("other", &labels())], &[1, 2], 10),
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
        &[IMAGES, LABELS, "2 records", "has 3"],
    );
    assert_refused(open(&images(), &images()), &[LABELS, "one integer for each record"]);
    let files = [(IMAGES, &images()[..]), (LABELS, &labels())];
    assert_refused(open_files(files, &[28, 28], 10), &[IMAGES, "[1, 2]", "[28, 28]"]);
    assert_refused(open_files(files, &[1, 2], 9), &[LABELS, "record 2 has the label 9"]);
}
