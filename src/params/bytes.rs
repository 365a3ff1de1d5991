//! Host memory for tensors, without needless copies. Burn's `from_bytes_vec` always makes one.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
    sync::Arc,
};

use burn::tensor::{Bytes, DType, Shape, TensorData};

/// A tensor of its own, with the bytes of `parts` end to end.
pub(crate) fn concatenated<'a>(
    parts: impl IntoIterator<Item = &'a [u8]>,
    shape: impl Into<Shape>,
    dtype: DType,
) -> TensorData {
    let mut bytes = Bytes::from_bytes_vec(Vec::new());
    parts.into_iter().for_each(|part| bytes.extend_from_byte_slice(part));
    TensorData::from_bytes(bytes, shape.into(), dtype)
}

/// A copy that keeps nothing else alive. A view holds all of its source, even once it is written to.
pub(crate) fn detached(data: &TensorData) -> TensorData {
    concatenated([data.as_bytes()], data.shape().clone(), data.dtype())
}

/// The bytes of `owner`, which stays alive and unchanged for as long as they do.
pub(crate) fn borrowed<T: Send + Sync + 'static>(owner: Arc<T>, bytes: fn(&T) -> &Bytes) -> Bytes {
    struct Loan<T>(Arc<T>, fn(&T) -> &Bytes);
    impl<T> AsRef<[u8]> for Loan<T> {
        fn as_ref(&self) -> &[u8] {
            self.1(&self.0)
        }
    }
    let property = bytes(&owner).property();
    Bytes::from_shared(bytes::Bytes::from_owner(Loan(owner, bytes)), property)
}

/// What `fill` writes, aligned for any element.
pub(super) fn filled<E>(
    len: usize,
    fill: impl FnOnce(&mut [u8]) -> Result<(), E>,
) -> Result<Bytes, E> {
    let mut bytes = Bytes::from_elems(super::huge_zeros::<u128>(len.div_ceil(size_of::<u128>())));
    fill(&mut bytes[..len])?;
    Ok(bytes.shared().view(0, len).expect("shared bytes have views"))
}

pub(crate) fn read_file(path: &Path) -> io::Result<Bytes> {
    let mut file = File::open(path)?;
    filled(file.metadata()?.len() as usize, |bytes| file.read_exact(bytes))
}
