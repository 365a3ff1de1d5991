use crate::optim::kernel::Lane;

/// The distinct rows among some ids.
#[derive(Clone)]
pub(super) struct Distinct {
    pub rows: Vec<usize>,
    /// The indices of the ids, row after row, and where those of each row start.
    pub uses: Vec<usize>,
    pub starts: Vec<usize>,
}

impl Distinct {
    /// Rows are in the order of their `key`, and a row's uses in the order of the ids.
    pub fn new(ids: &[usize], key: impl Fn(usize) -> usize) -> Self {
        let bits = |largest: usize| usize::BITS - largest.leading_zeros();
        let (use_bits, row_bits) = (bits(ids.len()), bits(ids.iter().copied().max().unwrap_or(0)));
        // One integer sorts several times faster than a tuple.
        let pack = |(index, &id): (usize, &usize)| {
            ((key(id) as u128) << row_bits | id as u128) << use_bits | index as u128
        };
        let mut order: Vec<_> = ids.iter().enumerate().map(pack).collect();
        order.sort_unstable();
        let uses: Vec<_> =
            order.iter().map(|packed| (packed & ((1 << use_bits) - 1)) as usize).collect();
        let (mut rows, mut starts) =
            (Vec::with_capacity(ids.len()), Vec::with_capacity(ids.len() + 1));
        for (start, &index) in uses.iter().enumerate() {
            if rows.last() != Some(&ids[index]) {
                rows.push(ids[index]);
                starts.push(start);
            }
        }
        starts.push(uses.len());
        Self { rows, uses, starts }
    }

    /// `rows`, of which those among `ids` are used. Both are distinct, and in rising order.
    pub fn among(rows: Vec<usize>, ids: &[usize]) -> Self {
        let starts = rows.iter().map(|row| ids.partition_point(|id| id < row)).chain([ids.len()]);
        Self { starts: starts.collect(), uses: (0..ids.len()).collect(), rows }
    }

    pub fn uses(&self, row: usize) -> &[usize] {
        &self.uses[self.starts[row]..self.starts[row + 1]]
    }

    /// Writes the sum of the values of each id's uses, for the rows from `first` on.
    pub fn sum<E: Lane>(&self, first: usize, values: &[E], width: usize, sums: &mut [E]) {
        for (row, sum) in (first..self.rows.len()).zip(sums.chunks_mut(width)) {
            let mut terms = self.uses(row).iter().map(|index| &values[index * width..][..width]);
            match terms.next() {
                Some(term) => sum.copy_from_slice(term),
                None => sum.fill(E::zero()),
            }
            terms.for_each(|term| {
                sum.iter_mut().zip(term).for_each(|(sum, &term)| *sum = *sum + term)
            });
        }
    }
}
