use std::{collections::HashMap, path::PathBuf};

use crate::data::DataError;

/// The names above the columns of a file that is read by position.
#[derive(Clone)]
pub(crate) struct Headings {
    pub(super) path: PathBuf,
    pub(super) names: Vec<Vec<u8>>,
}

impl Headings {
    /// Refuses columns that `first` has in another order. Other names prove nothing, even if they are
    /// numbered from another start.
    pub fn check_against(&self, first: &Self) -> Result<(), DataError> {
        let places: HashMap<_, _> = first.names.iter().zip(0_usize..).collect();
        let pairs = self.names.iter().zip(&first.names).enumerate();
        let moved = pairs.filter(|(_, (name, other))| name != other);
        let moved: Vec<_> =
            moved.filter_map(|(column, (name, _))| Some((column, *places.get(name)?))).collect();
        let Some(&[(column, _), _]) =
            moved.array_windows().find(|[(_, place), (_, next)]| next < place)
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
