use super::*;
use crate::support::assert_refused;

fn declared() -> CtfConfig {
    CtfConfig::new(vec![
        StreamConfig::dense("x", 2),
        StreamConfig::sparse("tag", 5).with_alias(Some("t".into())),
    ])
}

fn parse(config: CtfConfig, content: &str) -> Outcome<Vec<Sequence>> {
    let folder = Folder::new();
    read(config.open([folder.write("data.ctf", content)])?)
}

#[test]
fn files_as_people_save_them_read_alike() {
    for content in [
        "0 |x 1 0.5 |t 4:1\n0 |x 3 0\n1 |x 0 0 |t 0:2 3:-7\n",
        "\u{feff}0 |x 1 .5 |t 4:1\r\n\r\n0 |x 3\r\n1 |x |t 0:2 3:-7",
        "|# made by hand\n8|t 4:1.0|x\t1e0  +0.5 \n  |x 3 0 |# a |# pipe\n 2 |other 9 |x 0 0\t|t 0:2\t3:-7\n\n",
    ] {
        let sequences = parse(declared(), content).unwrap();
        assert_eq!(column(&sequences, "x"), [vec![1.0, 0.5, 3.0, 0.0], vec![0.0, 0.0]]);
        assert_eq!(column(&sequences, "tag"), [vec![1.0], vec![2.0, -7.0]]);
    }
}

#[test]
fn without_ids_each_line_is_a_sequence() {
    assert_eq!(parse(declared(), "|x 1 2 |t\n|x 3 4 |t\n").unwrap().len(), 2);
    assert_eq!(
        parse(declared().with_skip_ids(true), "0 |x 1 2 |t\n0 |x 3 4 |t\n").unwrap().len(),
        2
    );
    assert_refused(parse(declared(), "|x 1 2 |t\n0 |x 3 4 |t\n"), &["line 2", "skip_ids"]);
}

#[test]
fn the_length_is_that_of_the_longest_or_the_chosen_stream() {
    let folder = Folder::new();
    let file = folder.write("data.ctf", "0 |x 1 2 |t\n0 |x 1 2 |t\n0 |x 1 2\n1 |x 1 2 |t\n");
    let mut config = declared();
    assert_eq!(config.open([&file]).unwrap().lengths().unwrap(), Some(vec![3, 1]));
    config.streams[1].defines_length = true;
    assert_eq!(config.open([&file]).unwrap().lengths().unwrap(), Some(vec![2, 1]));
}

#[test]
fn a_malformed_line_is_named() {
    for (line, phrase) in [
        ("2 |x 1 2 3 |t", "column 10: the sample has more than 2"),
        ("2 |x 1 two |t", "column 8: \"two\""),
        ("2 |x 1 nan |t", "not a finite number"),
        ("2 |x |t 5:1", "not below the declared 5"),
        ("2 |x |t 3", "`index:value`"),
        ("2 |x |x |t", "twice"),
        ("2 |x | |t", "name must follow"),
        ("two |x |t", "neither a sequence id"),
        ("2 |x 1 2", "no sample of the stream \"t\""),
        ("2 |x 1 2\n2 |t", "on every line"),
        ("0 |x |t", "comes back"),
    ] {
        let content = format!("0 |x 1 2 |t\n1 |x |t\n{line}");
        assert_refused(parse(declared(), &content), &["data.ctf, line 3", phrase]);
    }
    assert_refused(parse(declared(), "|x 1 |t\n|x 2 |t"), &["data.ctf", "declared with 2 values"]);
}

#[test]
fn long_sequences_stay_whole_across_chunks_and_files() {
    let folder = Folder::new();
    let sequence = |id| format!("{id} |x {id} 1 |t 1:1\n").repeat(length(id));
    let files = [0..3000, 3000..7000]
        .map(|ids| folder.write(&ids.end.to_string(), ids.map(sequence).collect::<String>()));
    let mut found = column(&read_with(config(0, 6), declared().open(files).unwrap()).unwrap(), "x");
    found.sort_by_key(|values| values[0] as usize);
    assert!(found.into_iter().eq((0..7000).map(|id| [id as f64, 1.0].repeat(length(id)))));
}
