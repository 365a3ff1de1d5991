//! The weights of one shard, and the updater that changes them.

use std::{collections::BTreeMap, sync::Arc};

use burn::{
    module::{Devices, Module, ModuleMapper, ModuleVisitor, Param, ParamGroup},
    optim::{GradientsParams, lr_scheduler::module_lr_scheduler::ModuleLrScheduler},
    store::RecordError,
    tensor::{Device, Tensor, TensorData},
};

use super::{message::Push, slices::Slice};
use crate::{
    optim::{SavedState, Updater},
    params::{Buffer, Role, blend, exact_tensor},
};

/// A buffer for each slice. Readers hold a snapshot, which an update copies instead of changing.
pub(super) type Weights = Arc<Vec<TensorData>>;

pub(super) struct Store {
    pub slices: Vec<Slice>,
    pub weights: Weights,
    pub updater: Updater,
    device: Device,
    /// Gradient buffers to use again.
    spare: Vec<Vec<TensorData>>,
}

impl Store {
    pub fn new(slices: Vec<Slice>, updater: Updater, device: Device) -> Self {
        Self { slices, weights: Arc::default(), updater, device, spare: Vec::new() }
    }

    /// Buffers to receive into.
    pub fn blanks(&mut self) -> Vec<TensorData> {
        self.spare.pop().unwrap_or_else(|| self.slices.iter().map(Slice::zeros).collect())
    }

    pub fn recycle(&mut self, buffers: Vec<TensorData>) {
        self.spare.push(buffers);
    }

    pub fn restore(&mut self, whole: &SavedState) -> Result<(), RecordError> {
        let stretches =
            self.slices.iter().map(|slice| (slice.listing.id.val(), slice.elements.clone()));
        self.updater = self.updater.clone().with_state(whole.cut(&stretches.collect()))?;
        Ok(())
    }

    /// Takes a step on the mean of a group's gradients, and takes the mean of its statistics.
    pub fn update(&mut self, pushes: Vec<(Push, Vec<TensorData>)>) {
        let rate = |slice: &Slice| pushes.iter().find_map(|(push, _)| push.rates[slice.buffer]);
        let rates: Vec<_> = self.slices.iter().map(rate).collect();
        let means = self.mean(pushes);
        let mut weights = Arc::unwrap_or_clone(std::mem::take(&mut self.weights));
        let (mut grads, mut ids_by_rate, mut held) =
            (GradientsParams::new(), BTreeMap::new(), Vec::new());
        for (((slice, weight), mut mean), rate) in
            self.slices.iter().zip(&mut weights).zip(means).zip(rates)
        {
            if slice.listing.role == Role::Statistic {
                std::mem::swap(weight, &mut mean);
            }
            held.push(exact_tensor::<1>(mean, &self.device));
            if let Some((rate, grad)) = rate.zip(held.last()) {
                grads.register(slice.listing.id, grad.clone());
                ids_by_rate.entry(rate.to_bits()).or_insert_with(Vec::new).push(slice.listing.id);
            }
        }
        // Burn searches a group for each parameter, so the commonest rate does without one.
        let common =
            ids_by_rate.iter().max_by_key(|(_, ids)| ids.len()).map_or(0, |(&rate, _)| rate);
        ids_by_rate.remove(&common);
        let rates = ids_by_rate
            .into_iter()
            .fold(ModuleLrScheduler::new(f64::from_bits(common)), |rates, (rate, ids)| {
                rates.with_group(ParamGroup::from_ids(ids), f64::from_bits(rate))
            });
        let (module, statistics) = self.module(weights);
        let module = self.updater.step({ rates }.step(), module, grads);
        self.weights = module.into_weights(statistics);
        self.recycle(held.into_iter().map(Tensor::into_data).collect());
    }

    pub fn averaged(&self) -> Weights {
        let (module, statistics) = self.module(self.weights.to_vec());
        self.updater.averaged(&module).unwrap_or(module).into_weights(statistics)
    }

    /// In the order of the workers, so that a synchronous run repeats to the bit.
    fn mean(&mut self, pushes: Vec<(Push, Vec<TensorData>)>) -> Vec<TensorData> {
        let (total, count) =
            (pushes.iter().map(|(push, _)| push.samples).sum::<usize>(), pushes.len());
        let share = |push: &Push| {
            if total == 0 { 1.0 / count as f64 } else { push.samples as f64 / total as f64 }
        };
        let mut terms = pushes.into_iter().map(|(push, buffers)| (share(&push), buffers));
        let (mut kept, mut means) = terms.next().expect("a step has a push");
        for (added, buffers) in terms {
            means
                .iter_mut()
                .zip(&buffers)
                .for_each(|(mean, buffer)| blend(mean, kept, buffer, added));
            self.recycle(buffers);
            kept = 1.0;
        }
        means
    }

    /// The trained slices, and the statistics with gaps where those were.
    fn module(&self, weights: Vec<TensorData>) -> (Slices, Vec<Option<TensorData>>) {
        let (mut params, mut statistics) = (Vec::new(), Vec::new());
        for (Slice { listing, .. }, weight) in self.slices.iter().zip(weights) {
            if listing.role == Role::Statistic {
                statistics.push(Some(weight));
            } else {
                let tensor = Tensor::from_data(weight, (&self.device, listing.dtype)).autodiff();
                params.push((listing.path.clone(), Param::initialized(listing.id, tensor)));
                statistics.push(None);
            }
        }
        (Slices(params), statistics)
    }
}

/// Slices under the paths and ids of their parameters, so that groups and records fit the model.
#[derive(Clone, Debug)]
struct Slices(Vec<(String, Param<Tensor<1>>)>);

const CONTAINER: &str = "Struct:Slices";

impl Slices {
    fn into_weights(self, statistics: Vec<Option<TensorData>>) -> Weights {
        let mut trained =
            self.0.into_iter().map(|(_, param)| Buffer::of(param.consume().1).into_data());
        Arc::new(
            statistics
                .into_iter()
                .filter_map(|statistic| statistic.or_else(|| trained.next()))
                .collect(),
        )
    }

    fn each(self, mut change: impl FnMut(&str, Param<Tensor<1>>) -> Param<Tensor<1>>) -> Self {
        let changed = |(path, param): (String, _)| {
            let param = change(&path, param);
            (path, param)
        };
        Self(self.0.into_iter().map(changed).collect())
    }
}

impl Module for Slices {
    fn collect_devices(&self, devices: Devices) -> Devices {
        self.0.iter().fold(devices, |devices, (_, param)| param.collect_devices(devices))
    }

    fn fork(self, device: &Device) -> Self {
        self.each(|_, param| param.fork(device))
    }

    fn to_device(self, device: &Device) -> Self {
        self.each(|_, param| param.to_device(device))
    }

    fn train(self) -> Self {
        self.each(|_, param| param.train())
    }

    fn valid(&self) -> Self {
        self.clone().each(|_, param| param.valid())
    }

    fn materialize(self) -> Self {
        self
    }

    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        for (path, param) in &self.0 {
            visitor.enter_module(path, CONTAINER);
            visitor.visit_float(param);
            visitor.exit_module(path, CONTAINER);
        }
    }

    fn map<M: ModuleMapper>(self, mapper: &mut M) -> Self {
        self.each(|path, param| {
            mapper.enter_module(path, CONTAINER);
            let param = mapper.map_float(param);
            mapper.exit_module(path, CONTAINER);
            param
        })
    }
}
