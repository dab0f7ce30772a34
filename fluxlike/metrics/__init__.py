"""From a batch's items to one number, and from many batches' numbers to the data's."""
