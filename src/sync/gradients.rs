//! One step's gradients as the buffers of a sum.

use std::vec;

use burn::{
    module::{Module, ModuleVisitor, Param},
    optim::GradientsParams,
    tensor::{Tensor, TensorData},
};

use super::weights::Inventory;
use crate::{
    comm::{Comm, Companions, Overwrite, WorkerError},
    optim::{TableHandle, offered},
    params::{Buffer, Role, download, is_splittable, with_buffers, with_stand_ins},
};

enum Gradient {
    Absent,
    Dense(Buffer),
    Sparse(Vec<usize>, Buffer),
}

/// An entry for each float tensor of a model, in the order of traversal, and the gradients of split
/// layers, which stay with their worker.
pub(super) struct Gradients(Vec<Gradient>, GradientsParams);

impl Gradients {
    pub fn take(model: &impl Module, inventory: &Inventory, grads: GradientsParams) -> Self {
        struct Take(GradientsParams, Vec<Gradient>, bool);
        impl ModuleVisitor for Take {
            fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
                if self.2 && is_splittable() {
                    return self.1.push(Gradient::Absent);
                }
                self.1.push(match (self.0.remove::<D>(param.id), offered()) {
                    (None, _) => Gradient::Absent,
                    (Some(grad), None) => Gradient::Dense(Buffer::of(grad)),
                    (Some(ticket), Some(table)) => {
                        let (rows, sums) = table.take_gradient(&ticket.into_data());
                        Gradient::Sparse(rows, sums)
                    }
                });
            }
        }
        let mut take = Take(grads, Vec::new(), !inventory.splits.is_empty());
        with_stand_ins(|| model.visit(&mut take));
        Self(take.1, take.0)
    }

    /// On the host, for a model without sparse tables.
    pub fn into_dense(self) -> impl Iterator<Item = Option<TensorData>> {
        let dense = |grad| if let Gradient::Dense(grad) = grad { Some(grad) } else { None };
        let grads: Vec<_> = self.0.into_iter().map(dense).collect();
        let is_given: Vec<_> = grads.iter().map(Option::is_some).collect();
        let mut grads = download(grads.into_iter().flatten().collect()).into_iter();
        is_given.into_iter().map(move |is_given| is_given.then(|| grads.next())?)
    }

    /// A bit for each tensor that has a gradient.
    pub fn marks(&self) -> Vec<u64> {
        let word = |grads: &[Gradient]| {
            grads
                .iter()
                .rev()
                .fold(0, |word, grad| word << 1 | u64::from(!matches!(grad, Gradient::Absent)))
        };
        self.0.chunks(64).map(word).collect()
    }

    /// The weighted sum over all workers of the gradients that any has `marked`. Running statistics
    /// are merged along with them.
    pub fn sum<M: Module>(
        self,
        comm: &Comm,
        inventory: &Inventory,
        model: M,
        marked: &[u64],
        weight: f64,
    ) -> Result<(M, GradientsParams), WorkerError> {
        let is_marked: Vec<_> =
            (0..self.0.len()).map(|index| marked[index / 64] >> (index % 64) & 1 == 1).collect();
        let mut fill = Fill {
            comm,
            given: self.0.into_iter(),
            is_marked: is_marked.iter(),
            filled: Vec::new(),
        };
        with_stand_ins(|| model.visit(&mut fill));
        let (mut sums, rows): (Vec<_>, Vec<_>) =
            fill.filled.into_iter().collect::<Result<_, _>>()?;

        let with_gradient = inventory
            .dense
            .iter()
            .zip(&is_marked)
            .filter(|(_, is_marked)| **is_marked)
            .map(|(listing, _)| listing);
        let names: Vec<_> = with_gradient
            .chain(inventory.listed(&[Role::Statistic]))
            .map(|listing| &*listing.path)
            .collect();
        let model = with_buffers(model, &inventory.dense, &[Role::Statistic], |mut statistics| {
            sums.append(&mut statistics);
            sums = comm.weighted_sum(
                weight,
                std::mem::take(&mut sums),
                Some(&names),
                &Companions::default(),
                &Overwrite,
            )?;
            Ok::<_, WorkerError>(sums.split_off(rows.len()))
        })?;

        let mut put =
            Put { sums: sums.into_iter().zip(rows), is_marked: is_marked.iter(), grads: self.1 };
        with_stand_ins(|| model.visit(&mut put));
        Ok((model, put.grads))
    }
}

/// Gives each marked tensor a buffer of the same shape on all workers, and a table's its rows.
struct Fill<'a> {
    comm: &'a Comm<'a>,
    given: vec::IntoIter<Gradient>,
    is_marked: std::slice::Iter<'a, bool>,
    filled: Vec<Result<(Buffer, Vec<usize>), WorkerError>>,
}

impl Fill<'_> {
    fn rows(
        &self,
        table: &TableHandle,
        given: Option<(Vec<usize>, Buffer)>,
    ) -> Result<(Buffer, Vec<usize>), WorkerError> {
        let union = self.comm.union(given.as_ref().map_or(&[], |(rows, _)| rows))?;
        Ok((table.spread_gradient(given, &union), union))
    }
}

impl ModuleVisitor for Fill<'_> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let (Some(given), Some(true)) = (self.given.next(), self.is_marked.next()) else { return };
        self.filled.push(match (given, offered()) {
            (Gradient::Dense(grad), _) => Ok((grad, Vec::new())),
            (Gradient::Sparse(rows, sums), Some(table)) => self.rows(&table, Some((rows, sums))),
            (_, Some(table)) => self.rows(&table, None),
            (_, None) => Ok((Buffer::of(param.zeros_like()), Vec::new())),
        });
    }
}

struct Put<'a, I> {
    sums: I,
    is_marked: std::slice::Iter<'a, bool>,
    grads: GradientsParams,
}

impl<I: Iterator<Item = (Buffer, Vec<usize>)>> ModuleVisitor for Put<'_, I> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let Some((mut sum, rows)) =
            self.is_marked.next().filter(|is_marked| **is_marked).and_then(|_| self.sums.next())
        else {
            return;
        };
        if let Some(table) = offered() {
            sum = Buffer::Host(table.put_gradient(rows, sum));
        }
        self.grads.register(param.id, sum.into_tensor::<D>(&param.device().inner(), param.dtype()));
    }
}
