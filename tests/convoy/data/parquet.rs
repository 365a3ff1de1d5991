use super::*;
use crate::support::assert_refused;

fn open(name: &str, streams: &[StreamConfig]) -> Result<FileSource, DataError> {
    ParquetConfig::new().with_streams(streams.into()).open([fixture(name)])
}

#[test]
fn numbers_lists_structs_and_strings_are_streams() {
    let source =
        ParquetConfig::new().open(["snappy.parquet", "zstd.parquet"].map(fixture)).unwrap();
    assert_eq!(source.lengths().unwrap().unwrap(), [2, 2, 2, 3, 4, 5].repeat(2));
    let sequences = read(source).unwrap();
    assert_eq!(sequences.len(), 12);
    for (row, sequence) in (0..6).cycle().zip(sequences) {
        let (values, number) = (|stream| sequence.values(stream).unwrap(), row as f64);
        let numbers = ["id", "half", "odd", "meta.weight"].map(values).concat();
        assert_eq!(numbers, [number, number / 2.0, number % 2.0, number / 4.0]);
        assert_eq!(values("tokens"), [0.0, 1.0, 2.0, 3.0, 4.0][..row]);
        assert_eq!(values("vector"), [number, -number]);
        assert_eq!(values("frames"), [1.0, 2.0, number].repeat(1 + row % 2));
        assert_eq!(sequence.samples("frames").unwrap(), 1 + row % 2);
        assert_eq!(sequence.bytes("text").unwrap(), format!("row {row}").as_bytes());
    }
}

#[test]
fn declared_streams_choose_rename_and_cut_columns() {
    let sequences = read(
        open("zstd.parquet", &[StreamConfig::dense("x", 2).with_alias(Some("vector".into()))])
            .unwrap(),
    )
    .unwrap();
    assert_eq!((sequences[3].streams().len(), sequences[3].samples("x").unwrap()), (1, 1));
    assert_refused(
        open("zstd.parquet", &[StreamConfig::dense("vektor", 2)]),
        &["zstd.parquet", "\"vector\""],
    );
    assert_refused(
        read(open("zstd.parquet", &[StreamConfig::dense("tokens", 2)]).unwrap()),
        &["row 1", "multiple"],
    );
}

#[test]
fn a_row_with_a_null_is_invalid() {
    assert_refused(
        read(open("nulls.parquet", &[]).unwrap()),
        &["nulls.parquet", "row 1, column \"id\"", "null"],
    );
    let lenient = BlockRandomizerConfig::unshuffled().with_max_invalid(2);
    let sequences = read_with(lenient, open("nulls.parquet", &[]).unwrap()).unwrap();
    assert_eq!(column(&sequences, "tokens"), [vec![1.0], vec![]]);
}

#[test]
fn a_flipped_or_missing_byte_never_shortens_the_epoch() {
    let (folder, whole) = (Folder::new(), fs::read(fixture("snappy.parquet")).unwrap());
    let read_all =
        |bytes: &[u8]| read(ParquetConfig::new().open([folder.write("bad.parquet", bytes)])?);
    assert_refused(read_all(&whole[..whole.len() - 1]), &["bad.parquet"]);
    for at in (0..whole.len()).step_by(5) {
        let mut bytes = whole.clone();
        bytes[at] ^= 0x44;
        match read_all(&bytes) {
            Ok(sequences) => assert_eq!(sequences.len(), 6, "byte {at}"),
            failed => assert_refused(failed, &["bad.parquet"]),
        }
    }
}
