use super::*;
use crate::support::assert_refused;

#[test]
fn class_folders_give_upright_images_of_one_size() {
    let (source, classes) = ImageConfig::new(8, 8).open_folder(fixture("images")).unwrap();
    assert_eq!(classes, ["cat", "dog"]);
    let sequences = read(source).unwrap();
    assert_eq!(column(&sequences, "label"), [[0.0], [1.0]]);
    let sideways = sequences[0].bytes("image").unwrap();
    assert!(
        sideways[..72].iter().all(|&value| value > 245)
            && sideways[120..].iter().all(|&value| value < 10)
    );
    assert_eq!(sequences[1].bytes("image").unwrap(), [0, 0, 255].repeat(64));
}

#[test]
fn a_damaged_image_is_named_and_stray_files_are_passed_over() {
    let folder = Folder::new();
    assert_refused(
        ImageConfig::new(8, 8).open_folder(folder.path()),
        &["no subfolders with images"],
    );
    fs::create_dir(folder.path().join("cat")).unwrap();
    let whole = fs::read(fixture("images/dog/more/wide.png")).unwrap();
    for (name, content) in
        [("cat/cut.png", &whole[..70]), ("cat/._cut.png", b"?"), ("cat/Thumbs.db", b"?")]
    {
        folder.write(name, content);
    }
    let (source, _) = ImageConfig::new(8, 8).open_folder(folder.path()).unwrap();
    assert_eq!(source.extent().records(), 1);
    assert_refused(read(source), &["cut.png"]);
}

#[cfg(feature = "parquet")]
#[test]
fn a_hugging_face_image_column_is_decoded() {
    let open = || {
        let table = ParquetConfig::new().open([fixture("images.parquet")]).unwrap();
        ImageConfig::new(2, 2).decode(table, "image").unwrap()
    };
    assert_refused(read(open()), &["images.parquet", "row 2"]);
    let sequences =
        read_with(BlockRandomizerConfig::unshuffled().with_max_invalid(1), open()).unwrap();
    assert_eq!(column(&sequences, "label"), [[7.0], [8.0]]);
    assert_eq!(sequences[1].bytes("image").unwrap(), [1, 100, 200].repeat(4));
}

#[test]
fn a_jobs_held_out_images_have_the_labels_of_its_training_data() {
    let folder = Folder::new();
    let labels = |class: &str| -> Outcome<_> {
        fs::create_dir(folder.path().join(class))?;
        fs::copy(fixture("images/dog/more/wide.png"), folder.path().join(class).join("one.png"))?;
        let text = format!(
            "workspace = 'run'\nlength.epochs = 1\ndata.train.images = {{ folder = {:?}, shape = [2, 2, 3] }}
             data.test.images = {{ folder = '.', shape = [2, 2, 3] }}",
            fixture("images")
        );
        let data = crate::job::load(folder.path(), &text)?.data(|records, _| Ok(records))?;
        Ok(column(&epoch(&*data.test.unwrap()).concat(), "label"))
    };
    assert_eq!(labels("dog").unwrap(), [[1.0]]);
    assert_refused(labels("fox"), &["line 4", "fox", "no such class"]);
}
