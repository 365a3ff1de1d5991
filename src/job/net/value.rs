use std::fmt;

use burn::tensor::{Int, Tensor};

use crate::comm::Failure;

/// What goes from one layer to the next. The first dimension is always the batch.
#[derive(Clone, Debug)]
pub enum Features {
    /// `[batch, width]`
    Rows(Tensor<2>),
    /// `[batch, steps, width]`
    Sequences(Tensor<3>),
    /// `[batch, channels, height, width]`
    Images(Tensor<4>),
    /// `[batch, steps]`: labels or tokens, with −1 as padding.
    Ids(Tensor<2, Int>),
}

/// Applies an expression to the float tensor of any rank.
macro_rules! floats {
    ($features:expr, $tensor:ident => $body:expr) => {
        match $features.clone() {
            Features::Rows($tensor) => Ok(Features::from($body)),
            Features::Sequences($tensor) => Ok(Features::from($body)),
            Features::Images($tensor) => Ok(Features::from($body)),
            ids => Err(ids.unlike("numbers")),
        }
    };
}
pub(super) use floats;

macro_rules! kinds {
    ($($variant:ident($tensor:ty) $(as $name:ident)?,)*) => {$(
        impl From<$tensor> for Features {
            fn from(tensor: $tensor) -> Self {
                Self::$variant(tensor)
            }
        }

        $(impl Features {
            #[doc = concat!("The tensor of [`Features::", stringify!($variant), "`].\n\n# Errors\nIf they are of another kind.")]
            pub fn $name(&self) -> Result<$tensor, Failure> {
                if let Self::$variant(tensor) = self { Ok(tensor.clone()) } else { Err(self.unlike(stringify!($name))) }
            }
        })?
    )*};
}

kinds! {
    Rows(Tensor<2>),
    Sequences(Tensor<3>) as sequences,
    Images(Tensor<4>) as images,
    Ids(Tensor<2, Int>) as ids,
}

impl Features {
    /// With each record's numbers in one row.
    ///
    /// # Errors
    /// If they are ids.
    pub fn rows(&self) -> Result<Tensor<2>, Failure> {
        match self.clone() {
            Self::Rows(rows) => Ok(rows),
            Self::Sequences(sequences) => Ok(sequences.flatten(1, 2)),
            Self::Images(images) => Ok(images.flatten(1, 3)),
            Self::Ids(_) => Err(self.unlike("numbers")),
        }
    }

    /// That of one record.
    pub fn shape(&self) -> Vec<usize> {
        let shape = match self {
            Self::Rows(rows) => rows.shape(),
            Self::Sequences(sequences) => sequences.shape(),
            Self::Images(images) => images.shape(),
            Self::Ids(ids) => ids.shape(),
        };
        shape[1..].to_vec()
    }

    pub(super) fn length(&self) -> Option<usize> {
        matches!(self, Self::Sequences(_) | Self::Ids(_)).then(|| self.shape()[0])
    }

    /// With a row for each step of a sequence, and else for each record.
    pub(super) fn steps(&self) -> Result<Tensor<2>, Failure> {
        if let Self::Sequences(sequences) = self {
            Ok(sequences.clone().flatten(0, 1))
        } else {
            self.rows()
        }
    }

    pub(super) fn unlike(&self, wanted: &str) -> Failure {
        format!("it needs {wanted}, and gets {self}").into()
    }
}

/// As `images [16, 13, 13]`.
impl fmt::Display for Features {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self {
            Self::Rows(_) => "rows",
            Self::Sequences(_) => "sequences",
            Self::Images(_) => "images",
            Self::Ids(_) => "ids",
        };
        write!(f, "{kind} {:?}", self.shape())
    }
}
