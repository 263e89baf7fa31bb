mod gangs;
mod isolation;
mod objects;
mod scaling;
mod statuses;
