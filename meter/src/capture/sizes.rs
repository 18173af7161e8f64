//! The sizes that a captured model names.

use std::cell::RefCell;

/// Gives a captured model the sizes that its scenario file should have names for.
#[derive(Debug, Default)]
pub struct Sizes {
    /// For the names in their order. It is empty in the first call.
    given: Vec<u64>,
    named: RefCell<Vec<(String, u64)>>,
}

impl Sizes {
    pub(super) fn new(named: Vec<(String, u64)>, given: Vec<u64>) -> Self {
        Self { given, named: named.into() }
    }

    /// The value of the size `name` in this call of the closure. The scenario file has `default` for it, which
    /// `--set` and `--over` can change. Call the batch size `batch`.
    pub fn get(&self, name: &str, default: usize) -> usize {
        let mut named = self.named.borrow_mut();
        let known = named.iter().position(|(own, _)| own == name);
        let at = known.unwrap_or(named.len());
        named.extend(known.is_none().then(|| (name.to_owned(), default as u64)));
        *self.given.get(at).unwrap_or(&named[at].1) as usize
    }

    pub(super) fn into_named(self) -> Vec<(String, u64)> {
        self.named.into_inner()
    }
}
