//! What an adapter adds to a weight, as a sum of rank-one terms.

/// One row of `A` with its column of `B`. It adds `scale · b aᵀ` to a matrix.
#[derive(Debug, Clone)]
pub struct Term {
    /// A value for each input.
    pub a: Vec<f32>,
    /// A value for each output.
    pub b: Vec<f32>,
    /// The factor that follows from the adapter's alpha and rank.
    pub scale: f32,
}

/// What an adapter adds to a matrix, or to each matrix of a stack.
#[derive(Debug, Clone)]
pub struct LowRank {
    /// The number of a matrix's columns.
    pub inputs: usize,
    /// The number of a matrix's rows.
    pub outputs: usize,
    /// The terms of each matrix.
    pub matrices: Vec<Vec<Term>>,
}

impl LowRank {
    /// The update that changes none of `matrices` matrices.
    pub fn zero([matrices, outputs, inputs]: [usize; 3]) -> Self {
        Self { inputs, outputs, matrices: vec![Vec::new(); matrices] }
    }

    /// The numbers of its matrices, outputs and inputs.
    pub fn shape(&self) -> [usize; 3] {
        [self.matrices.len(), self.outputs, self.inputs]
    }

    /// The most terms that one of its matrices has.
    pub fn rank(&self) -> usize {
        self.matrices.iter().map(Vec::len).max().unwrap_or(0)
    }

    /// Adds another update of the same shape.
    pub fn add(&mut self, other: Self) {
        assert_eq!(self.shape(), other.shape());
        for (terms, more) in self.matrices.iter_mut().zip(other.matrices) {
            terms.extend(more);
        }
    }

    /// The update of the transposed matrices.
    pub fn transposed(mut self) -> Self {
        for term in self.matrices.iter_mut().flatten() {
            std::mem::swap(&mut term.a, &mut term.b);
        }
        Self { inputs: self.outputs, outputs: self.inputs, ..self }
    }

    /// The update of the matrices that consist of these rows.
    pub fn gather_rows(mut self, rows: impl IntoIterator<Item = usize>) -> Self {
        let rows = Vec::from_iter(rows);
        for term in self.matrices.iter_mut().flatten() {
            term.b = rows.iter().map(|&row| term.b[row]).collect();
        }
        Self { outputs: rows.len(), ..self }
    }

    /// The update of matrices with `outputs` rows, among which its own are at `places`.
    pub fn scatter_rows(mut self, places: impl IntoIterator<Item = usize> + Clone, outputs: usize) -> Self {
        for term in self.matrices.iter_mut().flatten() {
            let own = std::mem::replace(&mut term.b, vec![0.0; outputs]);
            for (place, value) in places.clone().into_iter().zip(own) {
                term.b[place] = value;
            }
        }
        Self { outputs, ..self }
    }

    /// The update of a stack of `count` matrices, which are consecutive rows of its only one.
    pub fn split_rows(self, count: usize) -> Self {
        let outputs = self.outputs / count;
        let part = |nth: usize| {
            let rows = |term: &Term| Term { a: term.a.clone(), b: term.b[nth * outputs..][..outputs].into(), ..*term };
            self.matrices[0].iter().map(rows).collect()
        };
        Self { inputs: self.inputs, outputs, matrices: (0..count).map(part).collect() }
    }
}
