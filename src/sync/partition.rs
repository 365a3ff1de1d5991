//! Takes a replica's [`ByUnits`](crate::nn::ByUnits) layers down to its worker's share, and back.

use std::sync::OnceLock;

use burn::{
    module::{Module, ModuleMapper, Param},
    tensor::Tensor,
};

use super::{LocalSgdConfig, SyncMethod, weights::Inventory};
use crate::{
    comm::{Comm, WorkerError},
    optim::{Updater, UpdaterError},
    params::{
        Buffer, Splits, Units, carried, download, exact_tensor, in_context_of, is_splittable,
        with_stand_ins,
    },
};

impl Inventory {
    /// Gives the replica's share, and from then on leaves its split layers out of all syncs.
    pub fn split<M: Module>(
        &mut self,
        comm: &Comm,
        config: &LocalSgdConfig,
        updater: &Updater,
        replica: M,
    ) -> Result<M, UpdaterError> {
        let (worker, workers) = (comm.worker(), comm.team.workers());
        let splits: Splits = self
            .dense
            .iter()
            .filter_map(|listing| Some((listing.path.clone(), listing.units?)))
            .collect();
        if workers == 1 || splits.is_empty() {
            return Ok(replica);
        }
        let unsuited = |setting, remedy| Err(UpdaterError::Unsuited { setting, remedy });
        if !matches!(config.method, SyncMethod::AllReduce) {
            return unsuited(
                "method",
                "layers that are split by units take every step together, so use all-reduce".into(),
            );
        }
        if updater.whole.clip_norm.is_some() {
            return unsuited(
                "clip_norm",
                "no worker has the whole gradient of a split layer, so use `clip_value`".into(),
            );
        }
        if let Some((path, Units { units, .. })) =
            splits.iter().find(|(_, split)| split.units < workers)
        {
            return unsuited(
                "workers",
                format!("{path:?} has {units} unit(s) for {workers} workers, so do not split it"),
            );
        }

        struct Cut(usize, usize);
        impl ModuleMapper for Cut {
            fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
                replaced(param, |whole| {
                    let (device, units) = (whole.device(), Units::of(&whole.shape()));
                    exact_tensor(units.cut(&whole.into_data(), self.0, self.1), &device)
                })
            }
        }
        let share = with_stand_ins(|| replica.map(&mut Cut(worker, workers)));
        self.splits = splits;
        self.refresh(&share);
        Ok(share)
    }

    /// A copy with whole layers. The workers of a process share those.
    pub fn joined<M: Module>(&self, comm: &Comm, copy: M) -> Result<M, WorkerError> {
        struct Join<'a, I>(&'a Comm<'a>, I, Result<(), WorkerError>);
        impl<I: Iterator<Item = Units>> ModuleMapper for Join<'_, I> {
            fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
                replaced(param, |share| match self.1.next().filter(|_| self.2.is_ok()) {
                    Some(units) => gather(self.0, units, share.clone())
                        .map_err(|error| self.2 = Err(error))
                        .unwrap_or(share),
                    None => share,
                })
            }
        }
        if self.splits.is_empty() {
            return Ok(copy);
        }
        let mut join = Join(
            comm,
            self.dense.iter().filter_map(|listing| self.splits.get(&listing.path).copied()),
            Ok(()),
        );
        let whole = with_stand_ins(|| copy.map(&mut join));
        join.2.map(|()| whole)
    }
}

fn gather<const D: usize>(
    comm: &Comm,
    units: Units,
    share: Tensor<D>,
) -> Result<Tensor<D>, WorkerError> {
    let (threads, device, whole) =
        (comm.team.local_workers().len(), share.device(), comm.shared(OnceLock::new)?);
    let to_leaders = (0..comm.team.workers())
        .map(|worker| (worker % threads == 0).then(|| Buffer::of(share.clone())));
    let shares =
        download(comm.bridge().all_to_all(to_leaders.collect())?.into_iter().flatten().collect());
    if comm.leads_process() {
        whole.get_or_init(|| {
            Buffer::Host(units.join(&shares)).into_tensor::<D>(&device, share.dtype())
        });
    }
    comm.shared(|| ())?;
    Ok(carried(whole.wait().clone(), &device))
}

/// Changes the value of a parameter if it is of a layer that can be split.
fn replaced<const D: usize>(
    param: Param<Tensor<D>>,
    change: impl FnOnce(Tensor<D>) -> Tensor<D>,
) -> Param<Tensor<D>> {
    if !is_splittable() {
        return param;
    }
    param.map(|old| {
        let (device, tracked) = (old.device(), old.is_require_grad());
        in_context_of(&device, change(old.without_autodiff())).set_require_grad(tracked)
    })
}
