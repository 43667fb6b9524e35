"""From a user's folders to a table of labels: the parts of `cnaps predict`."""
