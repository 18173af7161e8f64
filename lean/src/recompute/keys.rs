//! The keys of the GPU kernels' random numbers. A key stays on the device, so a segment can use it again with
//! neither a read nor a new seed.

use burn::tensor::{DType, Device, Distribution, Tensor};
use std::cell::RefCell;

/// The keys that a segment's first pass drew, in order.
#[derive(Clone, Default)]
pub(super) struct Keys(Vec<Tensor<1>>);

enum Pass {
    First(Keys),
    Second(std::vec::IntoIter<Tensor<1>>),
}

thread_local! {
    /// The segments that are running, outermost first. A closure passes nothing from its segment to its ops.
    static OPEN: RefCell<Vec<Pass>> = RefCell::default();
}

/// Also on a panic, the pass has ended afterwards.
fn within<T>(pass: Pass, work: impl FnOnce() -> T) -> (T, Option<Pass>) {
    struct Close(usize);
    impl Drop for Close {
        fn drop(&mut self) {
            OPEN.with_borrow_mut(|open| open.truncate(self.0));
        }
    }
    let _close = Close(OPEN.with_borrow(Vec::len));
    OPEN.with_borrow_mut(|open| open.push(pass));
    (work(), OPEN.with_borrow_mut(Vec::pop))
}

impl Keys {
    pub fn record<T>(work: impl FnOnce() -> T) -> (T, Self) {
        match within(Pass::First(Self::default()), work) {
            (output, Some(Pass::First(keys))) => (output, keys),
            _ => unreachable!("passes end in the reverse order of their beginning"),
        }
    }

    pub fn replay<T>(self, work: impl FnOnce() -> T) -> T {
        within(Pass::Second(self.0.into_iter()), work).0
    }
}

/// A new key from the device's generator or, in a segment's second pass, the one that the first pass got here.
pub(crate) fn draw_key(device: &Device) -> Tensor<1> {
    OPEN.with_borrow_mut(|open| {
        let second = open.iter().rposition(|pass| matches!(pass, Pass::Second(_)));
        let inner = &mut open[second.unwrap_or(0)..];
        let earlier = match inner.first_mut() {
            Some(Pass::Second(keys)) => keys.next(),
            _ => None,
        };
        let new =
            || Tensor::random([4], Distribution::Default, (&device.clone().inner(), DType::F32));
        let key = earlier.unwrap_or_else(new);
        for pass in inner {
            if let Pass::First(keys) = pass {
                keys.0.push(key.clone());
            }
        }
        key
    })
}
