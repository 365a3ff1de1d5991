//! Reads files through the block randomizer, and prints what they hold.
//!
//! ```sh
//! cargo run --release --example inspect -- digits.csv
//! cargo run --release --example inspect -- tags.ctf --stream word:sparse:50000 --stream tag:dense:1
//! ```

use std::{
    error::Error,
    path::{Path, PathBuf},
    process::ExitCode,
};

use burn::data::dataloader::DataLoader;
use burn_convoy::data::{
    BlockRandomizerConfig, CsvConfig, CtfConfig, FileSource, Stream, StreamConfig, Window,
};
use clap::Parser;
use serde_json::json;

/// Prints the sequences, samples and sums of values in data files.
#[derive(Parser)]
struct Options {
    /// Files of one format: .csv, .tsv, .npy, .parquet, IDX, or CNTK Text Format. Or a folder with
    /// a subfolder of images for each class
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// A stream to read. CNTK Text Format needs these
    #[arg(long = "stream", value_name = "NAME:dense|sparse:DIM", value_parser = stream)]
    streams: Vec<StreamConfig>,
    /// Whether a CSV's first row holds names, for a file that leaves it open
    #[arg(long, value_name = "BOOL")]
    header: Option<bool>,
    /// Whether a CSV's 1,500 is one and a half, for a file that leaves it open
    #[arg(long, value_name = "BOOL")]
    decimal_comma: Option<bool>,
    /// Read each line of CNTK Text Format as a sequence, whatever its id
    #[arg(long)]
    skip_ids: bool,
    /// The invalid sequences to skip before giving up
    #[arg(long, value_name = "N", default_value_t = 0)]
    max_invalid: usize,
    /// The decoded data to hold at once
    #[arg(long, value_name = "MIB", default_value_t = 1024)]
    window: u32,
    /// Print one line of JSON
    #[arg(long)]
    json: bool,
}

fn stream(text: &str) -> Result<StreamConfig, Box<dyn Error + Send + Sync>> {
    match text.rsplitn(3, ':').collect::<Vec<_>>()[..] {
        [dim, "dense", name] => Ok(StreamConfig::dense(name, dim.parse()?)),
        [dim, "sparse", name] => Ok(StreamConfig::sparse(name, dim.parse()?)),
        _ => Err("write it like features:dense:784 or words:sparse:50000".into()),
    }
}

fn main() -> ExitCode {
    match run(&Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run(options: &Options) -> Result<(), Box<dyn Error>> {
    let source = open(options)?;
    let streams = source.streams().to_vec();
    let is_there = |wanted: &&StreamConfig| {
        let wanted = (&wanted.name, wanted.kind, wanted.dim);
        streams.iter().any(|stream| (&stream.name, stream.kind, stream.dim()) == wanted)
    };
    if let Some(missing) = options.streams.iter().find(|wanted| !is_there(wanted)) {
        return Err(format!("{:?} is not among {streams:?} as declared", missing.name).into());
    }

    let loader = BlockRandomizerConfig::new(0)
        .with_window(Window::Bytes((options.window as usize) << 20))
        .with_max_invalid(options.max_invalid)
        .init(source)?
        .loader_with(256, |sequences, _device| Ok(sequences))?;
    let (mut sequences, mut totals) = (0, vec![(0, 0.0); streams.len()]);
    for batch in loader.iter() {
        for sequence in batch? {
            sequences += 1;
            for (Stream { name, .. }, (samples, sum)) in streams.iter().zip(&mut totals) {
                *samples += sequence.samples(name)?;
                *sum += sequence.values(name)?.iter().sum::<f64>();
            }
        }
    }

    if options.json {
        let entry = |(stream, (samples, sum)): (Stream, _)| {
            (stream.name, json!({ "samples": samples, "sum": sum }))
        };
        let streams: serde_json::Map<_, _> = streams.into_iter().zip(totals).map(entry).collect();
        println!("{}", json!({ "sequences": sequences, "streams": streams }));
    } else {
        println!("{sequences} sequences in {} chunks", loader.statistics().chunks_loaded);
        for (Stream { name, kind, shape, .. }, (samples, sum)) in streams.iter().zip(totals) {
            println!("{name:?}: {samples} samples, {kind:?} {shape:?}, sum {sum}");
        }
    }
    Ok(())
}

fn open(options: &Options) -> Result<FileSource, Box<dyn Error>> {
    let Options { files, streams, .. } = options;
    let name = files[0].file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let ending = name.trim_end_matches(".gz").rsplit('.').next().unwrap_or_default();
    let only_stream = streams.first().map_or("features", |stream| &stream.name);
    let arrays = |open: fn(&str, &Path) -> _| -> Result<_, _> {
        let sources = files.iter().map(|file| open(only_stream, file));
        FileSource::chain(sources.collect::<Result<Vec<_>, _>>()?)
    };
    let csv =
        CsvConfig::new().with_header(options.header).with_decimal_comma(options.decimal_comma);

    Ok(match ending {
        _ if files[0].is_dir() => cfg_select! {
            feature = "image" => burn_convoy::data::ImageConfig::new(32, 32).open_folder(&files[0])?.0,
            _ => return Err("a folder of images needs `--features image`".into()),
        },
        "parquet" => cfg_select! {
            feature = "parquet" => burn_convoy::data::ParquetConfig::new().with_streams(streams.clone()).open(files)?,
            _ => return Err("Parquet needs `--features parquet`".into()),
        },
        "npy" | "npz" => arrays(|stream, file| FileSource::npy([(stream, file)]))?,
        _ if ending.starts_with("idx") || ending.ends_with("ubyte") => {
            arrays(|stream, file| FileSource::idx([(stream, file)]))?
        }
        "csv" | "tsv" => csv.open(files)?,
        _ if ending != "ctf" && streams.is_empty() => csv.open(files)?,
        _ => CtfConfig::new(streams.clone()).with_skip_ids(options.skip_ids).open(files)?,
    })
}
