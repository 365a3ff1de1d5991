use super::*;
use crate::support::assert_refused;

#[test]
fn every_type_and_layout_that_numpy_writes_reads_alike() {
    let expected: Vec<Vec<_>> =
        (0..4).map(|record| (6 * record..6 * record + 6).map(f64::from).collect()).collect();
    for name in
        ["u1", "i1", "u2", "big-i2", "u4", "i4", "u8", "big-i8", "f2", "big-f4", "f8", "fortran"]
    {
        let source =
            FileSource::npy([("x", fixture(&format!("{name}.npy"))), ("y", fixture("bool.npy"))])
                .unwrap();
        assert_eq!(source.streams()[0].shape, [2, 3]);
        let middle: Vec<_> = source.read(1..3).unwrap().iter().flatten().cloned().collect();
        assert_eq!(column(&middle, "x"), expected[1..3], "{name}");
        assert_eq!(column(&read(source).unwrap(), "y"), [[1.0], [0.0], [0.0], [1.0]]);
    }
}

#[test]
fn files_chain_into_one_source_if_their_streams_agree() {
    let open = |name| FileSource::npy([("x", fixture(name))]).unwrap();
    let firsts =
        column(&read(FileSource::chain([open("u1.npy"), open("f8.npy")]).unwrap()).unwrap(), "x");
    assert!(firsts.iter().map(|record| record[0]).eq([0.0, 6.0, 12.0, 18.0].repeat(2)));
    assert_refused(
        FileSource::chain([open("u1.npy"), open("bool.npy")]),
        &["bool.npy", "u1.npy", "[2, 3]"],
    );
}

#[test]
fn what_is_no_whole_array_of_numbers_is_refused() {
    let (folder, whole) = (Folder::new(), fs::read(fixture("u1.npy")).unwrap());
    let header = String::from_utf8_lossy(&whole[10..128])
        .replace("(4, 2, 3), }           ", "(999999999999, 2, 3), }");
    for (content, phrase) in [
        (fs::read(fixture("strings.npy")).unwrap(), "not plain numbers"),
        (whole[..whole.len() - 1].into(), "truncated"),
        (
            [&whole[..10], header.as_bytes(), &whole[128..]].concat(),
            "promises 999999999999 records",
        ),
        (b"PK\x03\x04 and so on".into(), ".npz"),
    ] {
        assert_refused(
            FileSource::npy([("x", folder.write("bad.npy", content))]),
            &["bad.npy", phrase],
        );
    }
}
