//! The inside of Burn's records, which show it only as the bytes of a file.

use std::{collections::BTreeMap, path::Path};

use burn::{
    module::{Module, ModuleVisitor, Param},
    store::{ModuleRecord, RecordError},
    tensor::{Bool, Bytes, DType, Int, Shape, Tensor, TensorData},
};
use burn_pack::{Reader, Scalar, Writer};

use super::{Splits, Units, blend, bytes::filled, is_finite, precision, weights_hash};

#[derive(Clone, Default)]
pub(crate) struct Pack {
    pub tensors: BTreeMap<String, Stored>,
    pub scalars: BTreeMap<String, Scalar>,
    pub metadata: BTreeMap<String, String>,
}

#[derive(Clone)]
pub(crate) struct Stored {
    /// That of the parameter that it belongs to.
    pub id: Option<u64>,
    pub data: TensorData,
}

impl Stored {
    /// It looks at a piece at a time, so that a file is never all in memory.
    fn is_finite(&self) -> bool {
        const PIECE: usize = 1 << 18;
        let (bytes, dtype) = (self.data.bytes(), self.data.dtype());
        !dtype.is_float()
            || (0..bytes.len()).step_by(PIECE).all(|start| {
                let piece = bytes.view(start, bytes.len().min(start + PIECE));
                let piece = piece.expect("the tensors of a file, or of its bytes, are views");
                let len = piece.len() / dtype.size();
                is_finite(&TensorData::from_bytes(piece, [len], dtype))
            })
    }
}

impl Pack {
    pub fn from_bytes(bytes: Bytes) -> Result<Self, RecordError> {
        Self::read(Reader::from_bytes(bytes)?)
    }

    /// Its tensors stay in the file until they are used, which panics if they cannot be read then.
    pub fn open(path: &Path) -> Result<Self, RecordError> {
        Self::read(Reader::from_file_exact(path)?)
    }

    fn read(reader: Reader) -> Result<Self, RecordError> {
        let (scalars, metadata) = (reader.scalars().clone(), reader.metadata().clone());
        let mut tensors = BTreeMap::new();
        for tensor in reader.into_tensors()? {
            let (name, dtype, shape, id, bytes) = tensor.into_parts()?;
            tensors.insert(name, Stored { id, data: TensorData::from_bytes(bytes, shape, dtype) });
        }
        Ok(Self { tensors, scalars, metadata })
    }

    pub fn into_bytes(self) -> Result<Bytes, RecordError> {
        let writer = self.into_writer();
        Ok(filled(writer.size()?, |bytes| writer.write_into(bytes))?)
    }

    pub fn save(self, path: &Path) -> Result<(), RecordError> {
        Ok(self.into_writer().write_to_file(path)?)
    }

    fn into_writer(self) -> Writer {
        let tensors = self.tensors.into_iter().map(|(name, Stored { id, data })| {
            let (bytes, shape, dtype) = data.into_parts();
            burn_pack::Tensor::new(name, dtype, shape, id, bytes)
        });
        let writer = Writer::new(tensors.collect());
        let writer = self
            .scalars
            .iter()
            .fold(writer, |writer, (key, &value)| writer.with_scalar(key, value));
        self.metadata.iter().fold(writer, |writer, (key, value)| writer.with_metadata(key, value))
    }

    /// In a pack as it was read: the parameter of the first tensor that has a NaN or an infinity.
    pub fn first_not_finite(&self) -> Option<&str> {
        let (name, stored) = self.tensors.iter().find(|(_, stored)| !stored.is_finite())?;
        Some(path(&self.metadata, name, stored))
    }

    /// The first of the workers' packs, with its split parameters made whole.
    pub fn joined<E>(
        packs: impl IntoIterator<Item = Result<Self, E>>,
        splits: &Splits,
    ) -> Result<Self, E> {
        let (mut first, mut shares) = (None, BTreeMap::<_, Vec<_>>::new());
        for pack in packs {
            let mut pack = pack?;
            pack.each_split(splits, |name, _, data| {
                shares.entry(name.to_owned()).or_default().push(data.clone())
            });
            first.get_or_insert(pack);
        }
        let mut whole = first.unwrap_or_default();
        whole.each_split(splits, |name, units, data| *data = units.join(&shares[name]));
        Ok(whole)
    }

    /// With only one worker's share of the split parameters.
    pub fn cut(mut self, splits: &Splits, worker: usize, workers: usize) -> Self {
        self.each_split(splits, |_, units, data| *data = units.cut(data, worker, workers));
        self
    }

    fn each_split(
        &mut self,
        splits: &Splits,
        mut change: impl FnMut(&str, Units, &mut TensorData),
    ) {
        for (name, stored) in &mut self.tensors {
            let units = splits.get(path(&self.metadata, name, stored));
            if let Some(&units) = units.filter(|units| units.fits(stored.data.num_elements())) {
                change(name, units, &mut stored.data);
            }
        }
    }

    /// The weighted mean of each float tensor over the packs that have it. All else is that of the
    /// first to have it.
    pub fn mean<E>(packs: impl IntoIterator<Item = Result<(f64, Self), E>>) -> Result<Self, E> {
        let (mut mean, mut sums) = (Self::default(), BTreeMap::new());
        for pack in packs {
            let (weight, Self { tensors, mut scalars, mut metadata }) = pack?;
            scalars.append(&mut mean.scalars);
            metadata.append(&mut mean.metadata);
            (mean.scalars, mean.metadata) = (scalars, metadata);
            for (name, stored) in tensors {
                let Some(Stored { data, .. }) = mean.tensors.get_mut(&name) else {
                    sums.insert(name.clone(), (weight, stored.data.dtype()));
                    mean.tensors.insert(name, stored);
                    continue;
                };
                let (total, dtype) = sums.get_mut(&name).expect("it came with the tensor");
                if dtype.is_float() && weight > 0.0 && data.shape() == stored.data.shape() {
                    let precision = precision(*dtype);
                    if data.dtype() != precision {
                        *data = data.clone().convert_dtype(precision);
                    }
                    *total += weight;
                    let share = weight / *total;
                    blend(data, 1.0 - share, &stored.data.convert_dtype(precision), share);
                }
            }
        }
        let rounded =
            |((name, Stored { id, data }), (_, dtype)): ((String, Stored), (f64, DType))| {
                (name, Stored { id, data: data.convert_dtype(dtype) })
            };
        mean.tensors = mean.tensors.into_iter().zip(sums.into_values()).map(rounded).collect();
        Ok(mean)
    }

    /// Gives `model` these weights, which must be exactly its own unless they may be `partial`. It
    /// keeps its types, and its ids, on which parameter groups may rely.
    pub fn load_into<M: Module>(mut self, model: M, partial: bool) -> Result<M, RecordError> {
        for (path, (id, _)) in outline(&model) {
            self.tensors.entry(path).and_modify(|stored| stored.id = Some(id));
        }
        model.try_load_record(
            ModuleRecord::from_bytes(self.into_bytes()?)?
                .cast_to_module_dtype()
                .allow_partial(partial),
        )
    }
}

/// That of a tensor's parameter. An optimizer's record names tensors by ids, with their paths as metadata.
fn path<'a>(metadata: &'a BTreeMap<String, String>, name: &'a str, stored: &Stored) -> &'a str {
    stored.id.and_then(|id| metadata.get(&id.to_string())).map_or(name, String::as_str)
}

/// Saves a model as Burn does, unless the file has its weights already. Other weights that are
/// there stay, as `name.earlier-1.bpk` and so on.
pub(crate) fn save<M: Module>(model: &M, path: &Path) -> Result<(), RecordError> {
    let saved = ModuleRecord::load(path).and_then(|record| model.valid().try_load_record(record));
    if saved.is_ok_and(|saved| weights_hash(&saved) == weights_hash(model)) {
        return Ok(());
    }
    let mut names = (1..).map(|number| path.with_extension(format!("earlier-{number}.bpk")));
    if let Some(aside) = names.find(|name| !name.exists()).filter(|_| path.is_file()) {
        std::fs::rename(path, aside).map_err(|error| RecordError::Io(error.to_string()))?;
    }
    model.valid().save_file(path)
}

/// The id and the shape in a record of every tensor of a model, by its path. No value is read.
pub(crate) fn outline(model: &impl Module) -> BTreeMap<String, (u64, Shape)> {
    #[derive(Default)]
    struct Outline(Vec<String>, BTreeMap<String, (u64, Shape)>);
    impl ModuleVisitor for Outline {
        fn enter_module(&mut self, name: &str, _container: &str) {
            self.0.push(name.into());
        }

        fn exit_module(&mut self, _name: &str, _container: &str) {
            self.0.pop();
        }

        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            self.1.insert(self.0.join("."), (param.id.val(), param.lazy_shape()));
        }

        fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
            self.1.insert(self.0.join("."), (param.id.val(), param.lazy_shape()));
        }

        fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<D, Bool>>) {
            self.1.insert(self.0.join("."), (param.id.val(), param.lazy_shape()));
        }
    }
    let mut outline = Outline::default();
    model.visit(&mut outline);
    outline.1
}
