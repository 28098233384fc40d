//! What features keep for a pool or for a connection. A feature that is not used keeps nothing.

use std::any::Any;
use std::sync::Arc;

use parking_lot::Mutex;

#[derive(Default)]
pub(crate) struct Extensions(Mutex<Vec<Arc<dyn Any + Send + Sync>>>);

impl Extensions {
    /// There is one of each type, which is made when first asked for.
    pub fn get<T: Any + Default + Send + Sync>(&self) -> Arc<T> {
        let mut rooms = self.0.lock();
        let found = rooms.iter().find_map(|room| room.clone().downcast().ok());
        found.unwrap_or_else(|| {
            let room = Arc::<T>::default();
            rooms.push(room.clone());
            room
        })
    }
}
