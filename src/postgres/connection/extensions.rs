//! What features keep for a pool or for a connection. A feature that is not used keeps nothing.

use std::any::Any;
use std::sync::Arc;

use parking_lot::Mutex;

#[derive(Default)]
pub(crate) struct Extensions(Mutex<Vec<Arc<dyn Any + Send + Sync>>>);

impl Extensions {
    /// There is one of each type, which is made when first asked for.
    pub fn get<T: Any + Default + Send + Sync>(&self) -> Arc<T> {
        let mut all = self.0.lock();
        let found = all.iter().find_map(|value| value.clone().downcast().ok());
        found.unwrap_or_else(|| {
            let value = Arc::<T>::default();
            all.push(value.clone());
            value
        })
    }
}
