//! The weighted sum of buffers that are on GPUs. A process adds its own up on the first of them,
//! and only their mean goes through the host, to the other ranks.

use burn::tensor::{DType, Device, Tensor};
use rayon::ThreadPool;

use super::{
    spread::{Overwrite, Spread},
    sum::{Contribution, Fault, Sum},
};
use crate::params::{Buffer, Place, moved, staged};

impl Sum<'_, '_> {
    pub fn first_gpu(&self) -> Option<Device> {
        Some(self.workers.iter().flat_map(|worker| &worker.buffers).find_map(Buffer::gpu)?.0)
    }

    /// A buffer that no worker has on a GPU goes to `gpu`.
    pub fn on_gpus(
        &mut self,
        gpu: &Device,
        spread: &impl Spread<Tensor<1>>,
        pool: &ThreadPool,
    ) -> Result<(), Fault> {
        let weights: Vec<_> = self.workers.iter().map(|worker| worker.weight).collect();
        let count = self.workers[0].buffers.len();
        let homes: Vec<_> = (0..count).map(|index| self.home(index, gpu)).collect();
        let origins: Vec<Vec<_>> = self
            .workers
            .iter()
            .map(|worker| worker.buffers.iter().map(Buffer::gpu).collect())
            .collect();
        self.relocate(|_| homes.iter().cloned().map(Some).collect());
        let mut means: Vec<_> = (0..count).map(|index| self.mean(index, &homes[index])).collect();
        if self.link.ranks() > 1 {
            means = self.over_ranks(means, weights.iter().sum(), pool)?;
        } else {
            self.check(means.iter().enumerate())?;
        }

        for (index, (mean, (device, stored))) in means.into_iter().zip(homes).enumerate() {
            let (shape, dtype) = (mean.shape().clone(), mean.dtype());
            if shape.num_elements() == 0 {
                continue;
            }
            let at_home = |buffer: &Buffer| buffer.clone().into_flat(&device, stored);
            let companions = self.companions.get_mut(index).map_or(&mut [][..], Vec::as_mut_slice);
            let mut kept: Vec<_> = companions.iter().map(at_home).collect();
            let mut own: Vec<_> =
                self.workers.iter().map(|worker| at_home(&worker.buffers[index])).collect();
            spread.spread(
                &mut at_home(&mean),
                &mut kept.iter_mut().collect::<Vec<_>>(),
                &mut own.iter_mut().collect::<Vec<_>>(),
                &weights,
            );
            let buffers = self.workers.iter_mut().map(|worker| &mut worker.buffers[index]);
            for (buffer, values) in buffers.chain(companions).zip(own.into_iter().chain(kept)) {
                *buffer = Buffer::Gpu { values, shape: shape.clone(), dtype };
            }
        }
        self.relocate(|seat| origins[seat].clone());
        for worker in self.workers.iter_mut() {
            worker.buffers = worker.buffers.drain(..).map(Buffer::handed_over).collect();
        }
        let anchors = self.companions.iter().enumerate();
        self.check(anchors.filter_map(|(index, companions)| Some((index, companions.first()?))))
    }

    fn relocate(&mut self, places: impl Fn(usize) -> Vec<Place>) {
        for (seat, worker) in self.workers.iter_mut().enumerate() {
            worker.buffers = moved(std::mem::take(&mut worker.buffers), places(seat));
        }
    }

    /// Where a buffer is summed, and in which type.
    fn home(&self, index: usize, gpu: &Device) -> (Device, DType) {
        self.workers.iter().find_map(|worker| worker.buffers[index].gpu()).unwrap_or_else(|| {
            let dtype = self.workers[0].buffers[index].dtype();
            (gpu.clone(), if gpu.supports_dtype(dtype) { dtype } else { DType::F32 })
        })
    }

    /// Over the local workers. It is kept as a running mean, which leaves equal values as they are
    /// without the `f64` that a sum would need for that.
    fn mean(&self, index: usize, (device, stored): &(Device, DType)) -> Buffer {
        let at_home = |buffer: &Buffer| buffer.clone().into_flat(device, *stored);
        let (first, mut total) = (&self.workers[0].buffers[index], 0.0);
        let mut mean = None::<Tensor<1>>;
        for worker in self
            .workers
            .iter()
            .filter(|worker| worker.weight > 0.0 && first.shape().num_elements() > 0)
        {
            let values = at_home(&worker.buffers[index]);
            total += worker.weight;
            mean = Some(match mean {
                Some(mean) => (values - mean.clone()) * (worker.weight / total) + mean,
                None => values,
            });
        }
        let values = mean.unwrap_or_else(|| at_home(first));
        Buffer::Gpu { values, shape: first.shape().clone(), dtype: first.dtype() }
    }

    /// The other ranks see a process with one worker on the host.
    fn over_ranks(
        &self,
        means: Vec<Buffer>,
        weight: f64,
        pool: &ThreadPool,
    ) -> Result<Vec<Buffer>, Fault> {
        let (link, checks) = (self.link, self.checks);
        let summed = staged(means, |means| {
            let buffers = means.into_iter().map(Buffer::Host).collect();
            let mut process = Contribution { weight, buffers, fault: None };
            let mut sum = Sum { workers: &mut [&mut process], companions: &mut [], link, checks };
            pool.install(|| sum.on_host(&Overwrite))?;
            Ok(process.buffers.into_iter().map(Buffer::into_data).collect())
        });
        summed.map_err(|fault: Fault| self.fault_in(fault.buffer))
    }

    fn check<'a>(
        &self,
        mut buffers: impl Iterator<Item = (usize, &'a Buffer)> + Clone,
    ) -> Result<(), Fault> {
        if !self.checks || Buffer::are_finite(buffers.clone().map(|(_, buffer)| buffer)) {
            return Ok(());
        }
        let faulty = buffers.find(|(_, buffer)| !Buffer::are_finite([*buffer]));
        Err(self.fault_in(faulty.map_or(0, |(index, _)| index)))
    }

    fn fault_in(&self, buffer: usize) -> Fault {
        let is_culprit =
            |worker: &&mut Contribution| !Buffer::are_finite([&worker.buffers[buffer]]);
        Fault { seat: self.workers.iter().position(is_culprit).unwrap_or(0), buffer }
    }
}
