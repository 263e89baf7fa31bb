mod objects;
mod scaling;
mod statuses;
