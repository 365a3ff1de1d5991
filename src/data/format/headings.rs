use std::{collections::HashSet, path::PathBuf};

use crate::data::DataError;

/// The names above the columns of a file that is read by position.
#[derive(Clone)]
pub(crate) struct Headings {
    pub(super) path: PathBuf,
    pub(super) names: Vec<Vec<u8>>,
}

impl Headings {
    /// Refuses columns that `first` has in another order. Other names alone prove nothing.
    pub fn check_against(&self, first: &Self) -> Result<(), DataError> {
        let known: HashSet<_> = first.names.iter().collect();
        let mut pairs = self.names.iter().zip(&first.names);
        let Some(column) = pairs.position(|(name, other)| name != other && known.contains(name))
        else {
            return Ok(());
        };
        let [name, other] = [self, first].map(|file| String::from_utf8_lossy(&file.names[column]));
        let problem = format!(
            "column {} is {name:?}, but in {} it is {other:?}: put the columns in one order",
            column + 1,
            first.path.display()
        );
        Err(DataError::invalid(&self.path, problem))
    }
}
