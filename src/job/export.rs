//! Predictions and features as CSV.

use std::{fs, path::Path};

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
/// of several columns gets the headings `name_0`, `name_1` and so on.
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
    let whole = whole_shares(loader, 0..1, 1, &device(&model))?;
    replace(path.as_ref(), |partial| {
        let mut writer = csv::Writer::from_path(partial)?;
        for (index, batch) in Batches::new(&*whole[0]).enumerate() {
            let columns = columns(&model, batch?.0);
            if index == 0 {
                writer.write_record(
                    columns.iter().flat_map(|(name, values)| headings(name, values.dims()[1])),
                )?;
            }
            let rows = columns.first().map_or(0, |(_, values)| values.dims()[0]);
            if columns.iter().any(|(_, values)| values.dims()[0] != rows) {
                return Err("its columns have different numbers of rows".into());
            }
            let cells: Vec<_> =
                columns.into_iter().map(|(_, values)| (values.dims()[1], texts(values))).collect();
            for row in 0..rows {
                writer.write_record(
                    cells.iter().flat_map(|(width, texts)| &texts[row * width..][..*width]),
                )?;
            }
        }
        Ok(writer.flush()?)
    })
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
    match data.dtype() {
        DType::F64 => data.iter::<f64>().map(|value| value.to_string()).collect(),
        _ => data.iter::<f32>().map(|value| value.to_string()).collect(),
    }
}
