//! An optimizer's record, opened so that it can go to other processes, workers and servers.

use std::{collections::BTreeMap, ops::Range};

use burn::{
    module::{Module, Param},
    optim::{GradientsParams, OptimizerRecord},
    store::RecordError,
    tensor::{Device, Tensor},
};
use serde_json::{Value, json};

use super::{Updater, request::Request, tables, updater::visit_all};
use crate::params::{Listing, Pack, Stored, concatenated};

/// Its entries are named `id.field`, and its metadata has the path of each id.
#[derive(Clone, Default)]
pub(crate) struct SavedState(pub Pack);

impl SavedState {
    /// Gives each entry the id that its parameter has here. Burn draws new ones in each process.
    pub fn open(mut pack: Pack, listings: &[Listing]) -> Self {
        let here: BTreeMap<_, _> =
            listings.iter().map(|listing| (&listing.path, listing.id.val())).collect();
        let ids: BTreeMap<_, _> = pack
            .metadata
            .iter()
            .filter_map(|(id, path)| Some((id.clone(), *here.get(path)?)))
            .collect();
        let renamed = |name: String| {
            let (id, field) = name.split_at(name.find('.').unwrap_or(name.len()));
            ids.get(id).map_or_else(|| name.clone(), |id| format!("{id}{field}"))
        };
        for Stored { id, .. } in pack.tensors.values_mut() {
            *id = id.map(|id| ids.get(&id.to_string()).copied().unwrap_or(id));
        }
        Self(Pack {
            tensors: pack
                .tensors
                .into_iter()
                .map(|(name, stored)| (renamed(name), stored))
                .collect(),
            scalars: pack.scalars.into_iter().map(|(name, value)| (renamed(name), value)).collect(),
            metadata: pack.metadata.into_iter().map(|(id, path)| (renamed(id), path)).collect(),
        })
    }

    /// Adds the state of the next stretch of the parameters. Our updater's buffers are flat.
    pub fn joined(mut self, Self(mut next): Self) -> Self {
        for (name, Stored { id, mut data }) in next.tensors {
            if let Some(Stored { data: front, .. }) = self.0.tensors.get(&name) {
                let (bytes, len) = (
                    [front.as_bytes(), data.as_bytes()],
                    front.num_elements() + data.num_elements(),
                );
                data = concatenated(bytes, [len], data.dtype());
            }
            self.0.tensors.insert(name, Stored { id, data });
        }
        self.0.scalars.append(&mut next.scalars);
        self.0.metadata.append(&mut next.metadata);
        self
    }

    /// The state of the given elements of the parameters with these ids.
    pub fn cut(&self, stretches: &BTreeMap<u64, Range<usize>>) -> Self {
        let stretch = |name: &str| stretches.get(&name.split('.').next()?.parse().ok()?);
        let tensors = self.0.tensors.iter().filter_map(|(name, Stored { id, data })| {
            let (Range { start, end }, size) = (stretch(name)?.clone(), data.dtype().size());
            let bytes = data.as_bytes().get(start * size..end * size)?;
            let data = concatenated([bytes], [end - start], data.dtype());
            Some((name.clone(), Stored { id: *id, data }))
        });
        let (mut scalars, mut metadata) = (self.0.scalars.clone(), self.0.metadata.clone());
        scalars.retain(|name, _| stretch(name).is_some());
        metadata.retain(|id, _| stretch(id).is_some());
        Self(Pack { tensors: tensors.collect(), scalars, metadata })
    }
}

impl Updater {
    pub(crate) fn to_pack(&self) -> Result<Pack, RecordError> {
        Pack::from_bytes(self.to_record().into_bytes()?)
    }

    pub(crate) fn with_state(self, state: SavedState) -> Result<Self, RecordError> {
        Ok(self.load_record(OptimizerRecord::from_bytes(state.0.into_bytes()?)?))
    }

    /// Gives sparse tables their loaded history at once, because a sync may come before a step.
    pub(crate) fn attach<M: Module>(&mut self, model: M) -> M {
        if tables(&model).is_empty() {
            return model;
        }
        Request::Attach.during(|| visit_all(&mut self.optimizer, model))
    }

    /// `state` with that of sparse tables caught up and dense, so that it can be averaged.
    pub(crate) fn densified(
        &self,
        state: SavedState,
        model: &impl Module,
    ) -> Result<SavedState, RecordError> {
        if tables(model).is_empty() {
            return Ok(state);
        }
        let mut updater = self.clone().with_state(state)?;
        drop(Request::Densify.during(|| visit_all(&mut updater.optimizer, model.valid().train())));
        Ok(SavedState(updater.to_pack()?))
    }

    /// What tells it from another optimizer. Burn's hide their settings, so they take a few steps.
    pub(crate) fn description(&self, device: &Device) -> Value {
        if let [config, groups @ ..] = &self.configs[..] {
            return json!({ "updater": config, "groups": groups });
        }
        let matrix =
            |values: [[f32; 2]; 2]| Tensor::<2>::from_data(values, &device.clone().inner());
        let mut param = Param::from_tensor(matrix([[50.0, -2.0], [0.5, 0.0]]).autodiff());
        let mut optimizer = self.optimizer.clone();
        for grad in [[[1.0, -3.0], [0.01, 2.0]], [[-0.5, -1.0], [0.03, 9.0]]] {
            let mut grads = GradientsParams::new();
            grads.register(param.id, matrix(grad));
            param = optimizer.step(1.0, param, grads);
        }
        json!({ "outcome of two trial steps": param.val().into_data().iter::<f32>().collect::<Vec<_>>() })
    }
}
