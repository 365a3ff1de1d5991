//! Predictions and features as CSV.

use std::{fs, iter, path::Path};

use burn::{
    data::dataloader::DataLoader,
    module::Module,
    tensor::{DType, Tensor},
};

use super::JobError;
use crate::{
    comm::Failure,
    data::{Batches, whole_shares},
    params::device,
};

/// Writes the rows that `columns` makes of each batch, with the model in inference mode. A tensor
/// of several columns gets the headings `name_0`, `name_1` and so on. A NaN is an empty cell, and so
/// are those that a batch lacks because its sequences are shorter than another's.
///
/// The file appears only when it is whole. A [`BlockLoader`](crate::data::BlockLoader) does not move on.
///
/// # Errors
/// If the data cannot be read, the file cannot be written, or the columns do not line up.
pub fn write_csv<M: Module, B: 'static>(
    path: impl AsRef<Path>,
    model: &M,
    loader: &dyn DataLoader<B>,
    columns: impl Fn(&M, B) -> Vec<(String, Tensor<2>)>,
) -> Result<(), JobError> {
    let model = model.valid();
    replace(path.as_ref(), |partial| {
        let mut widths = Vec::new();
        let mut pass = || {
            let whole = whole_shares(loader, 0..1, 1, &device(&model))?;
            let batches = Batches::new(&*whole[0]).map(|batch| Ok(columns(&model, batch?.0)));
            write_rows(partial, batches, &mut widths)
        };
        // The first pass learns the widths, in case the first batch does not have the greatest.
        let is_whole = pass()? || pass()?;
        is_whole.then_some(()).ok_or_else(|| "its columns keep changing in width".into())
    })
}

/// Says whether all fitted the `widths`, or else widens those.
fn write_rows(
    path: &Path,
    batches: impl Iterator<Item = Result<Vec<(String, Tensor<2>)>, Failure>>,
    widths: &mut Vec<usize>,
) -> Result<bool, Failure> {
    let (mut writer, mut fits) = (csv::Writer::from_path(path)?, true);
    for (index, columns) in batches.enumerate() {
        let columns = columns?;
        if index == 0 {
            widths.resize(columns.len(), 0);
        }
        let rows = columns.first().map_or(0, |(_, values)| values.dims()[0]);
        if columns.len() != widths.len()
            || columns.iter().any(|(_, values)| values.dims()[0] != rows)
        {
            return Err(
                "its columns have different numbers of rows, or are not the same for all batches"
                    .into(),
            );
        }
        for ((_, values), width) in columns.iter().zip(&mut *widths) {
            fits &= index == 0 || values.dims()[1] <= *width;
            *width = values.dims()[1].max(*width);
        }
        if index == 0 {
            let names = columns.iter().zip(&*widths);
            writer.write_record(names.flat_map(|((name, _), &width)| headings(name, width)))?;
        }
        if !fits {
            continue;
        }
        let cells: Vec<_> =
            columns.into_iter().map(|(_, values)| (values.dims()[1], texts(values))).collect();
        for row in 0..rows {
            writer.write_record(cells.iter().zip(&*widths).flat_map(
                |((given, texts), &width)| {
                    let texts = texts[row * given..][..*given].iter().map(String::as_str);
                    texts.chain(iter::repeat("")).take(width)
                },
            ))?;
        }
    }
    writer.flush()?;
    Ok(fits)
}

/// Has `write` make a file under another name, so that a kill leaves the old one.
pub(super) fn replace(
    path: &Path,
    write: impl FnOnce(&Path) -> Result<(), Failure>,
) -> Result<(), JobError> {
    let partial = path.with_added_extension("partial");
    let written = write(&partial).and_then(|()| Ok(fs::rename(&partial, path)?));
    written.inspect_err(|_| drop(fs::remove_file(&partial))).map_err(JobError::at(path))
}

fn headings(name: &str, width: usize) -> impl Iterator<Item = String> {
    // A spreadsheet would run it as a formula.
    let guard = if name.starts_with(['=', '+', '-', '@', '\t', '\r']) { "'" } else { "" };
    (0..width).map(move |index| {
        if width == 1 { format!("{guard}{name}") } else { format!("{guard}{name}_{index}") }
    })
}

/// The shortest texts that read back as the same numbers.
fn texts(values: Tensor<2>) -> Vec<String> {
    let data = values.into_data();
    let text = |value: f64| match data.dtype() {
        _ if value.is_nan() => String::new(),
        DType::F64 => value.to_string(),
        _ => (value as f32).to_string(),
    };
    data.iter().map(text).collect()
}
