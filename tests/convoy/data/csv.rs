use super::*;
use crate::support::assert_refused;

fn rows(config: CsvConfig, content: impl AsRef<[u8]>) -> Outcome<Vec<Vec<f64>>> {
    let folder = Folder::new();
    let sequences = read(config.open([folder.write("data.csv", content)])?)?;
    let (labels, features) = (column(&sequences, "label"), column(&sequences, "features"));
    Ok(labels
        .into_iter()
        .zip(features)
        .map(|(label, features)| [label, features].concat())
        .collect())
}

#[test]
fn files_as_people_save_them_read_alike() {
    let expected = [[7.0, 0.5, -20.0], [3.0, 1.25, 300.0]];
    for content in [
        "7,0.5,-20\n3,1.25,300\n",
        "7,0.5,-20\r\n3,1.25,300",
        "7,0.5,-20\r3,1.25,300\r",
        "\u{feff}7,.5,-2e1\n\n \n3,+1.25,3E+2\n\n",
        " 7 , 0.5 ,-20 \n3,\t1.25, 300\n",
        "\u{feff}label,width,\"height, cm\"\n7,0.5,-20\n3,1.25,300\n",
        "\"7\",\"0.5\",\"-20\"\n\"3\", \"1.25\",\"300\"\n",
        "label\tx\ty\n7\t0.5\t-20\n3\t1.25\t300\n",
        "label;x;y\n7;0,5;-20\n;;\n3;1,25;300\n",
        "7,0.5,-20,,\n,,,,\n3,1.25,300,,\n",
    ] {
        assert_eq!(rows(CsvConfig::new(), content).unwrap(), expected, "{content:?}");
        assert_eq!(rows(CsvConfig::new(), gzip(content.as_bytes())).unwrap(), expected);
    }
}

#[test]
fn an_ambiguous_file_names_the_setting_that_settles_it() {
    let config = CsvConfig::new;
    for (content, phrase, settled, expected) in [
        (
            "0,1,2,3\n5,6,7,9",
            "`header`",
            config().with_header(Some(true)),
            &[5.0, 6.0, 7.0, 9.0][..],
        ),
        ("y,1\n5,6", "`header`", config().with_header(Some(true)), &[5.0, 6.0]),
        ("x,label\n5,6", "named label", config().with_header(Some(true)), &[5.0, 6.0]),
        ("1;1,500", "`decimal_comma`", config().with_decimal_comma(Some(true)), &[1.0, 1.5]),
        ("1|2", "commas, semicolons or tabs", config().with_delimiter(Some('|')), &[1.0, 2.0]),
    ] {
        assert_refused(rows(config(), content), &["data.csv, line 1", phrase]);
        assert_eq!(rows(settled, content).unwrap(), [expected]);
    }
}

#[test]
fn a_bad_row_is_named_by_its_line() {
    for (row, phrase) in [
        ("4,5", "2 values, but the first row has 3"),
        ("4,5,6,7", "4 values"),
        ("4,,6", "column 2"),
        ("4,5,NaN", "column 3: \"NaN\""),
        ("4,1e99,6", "not a finite number"),
        ("cat,5,6", "column 1: \"cat\""),
    ] {
        assert_refused(
            rows(CsvConfig::new(), format!("1,5,3\n1,5,3\n\n{row}\n")),
            &["data.csv, line 4", phrase],
        );
    }
    assert_refused(rows(CsvConfig::new(), ""), &["data.csv", "no rows"]);
    assert_refused(rows(CsvConfig::new(), b"\xff\xfe1\0,\x002\0"), &["data.csv", "UTF-16"]);
}

#[test]
fn an_index_is_cached_until_the_file_changes() {
    let (folder, cache) = (Folder::new(), Folder::new());
    let config = CsvConfig::new().with_index_folder(Some(cache.path().into()));
    let write = |rows| {
        folder.write("data.csv", (0..rows).map(|row| format!("{row},1,5\n")).collect::<String>())
    };
    let labels = |file: &PathBuf| {
        let sequences = read_with(super::config(0, 4), config.open([file]).unwrap()).unwrap();
        sorted(column(&sequences, "label").iter().map(|label| label[0] as usize).collect())
    };
    let file = write(20_000);
    assert_eq!(labels(&file), all(20_000));

    let index = fs::read_dir(cache.path()).unwrap().next().unwrap().unwrap().path();
    let written = || fs::metadata(&index).unwrap().modified().unwrap();
    fs::File::open(&index).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    assert_eq!((labels(&file), written()), (all(20_000), std::time::UNIX_EPOCH));

    assert_eq!(labels(&write(15_000)), all(15_000));
    fs::write(&index, "damaged").unwrap();
    assert_eq!(labels(&file), all(15_000));
}

#[test]
fn files_with_their_columns_in_another_order_are_refused() {
    let folder = Folder::new();
    let open = |header: &str| {
        let files = [("a.csv", "label,x,y"), ("b.csv", header)];
        CsvConfig::new()
            .open(files.map(|(name, header)| folder.write(name, format!("{header}\n1,5,3\n"))))
    };
    assert_refused(open("label,Y,x"), &["b.csv", "column 2 is \"y\"", "a.csv it is \"x\""]);
    for harmless in ["Label,X,Y", "class,left,top", "label,y,z", "1,5,4"] {
        assert!(open(harmless).is_ok(), "{harmless}");
    }
}

#[test]
#[cfg(target_os = "linux")]
fn many_gzip_files_take_few_descriptors() {
    let (folder, shards) = (Folder::new(), 600);
    let shard =
        |row| folder.write(&format!("{row}.csv.gz"), gzip(format!("{row},1,5\n").as_bytes()));
    let source = CsvConfig::new().open((0..shards).map(shard)).unwrap();
    assert!(fs::read_dir("/proc/self/fd").unwrap().count() < shards);
    let labels = column(&read(source).unwrap(), "label");
    assert_eq!(labels.iter().map(|label| label[0] as usize).collect::<Vec<_>>(), all(shards));
}
