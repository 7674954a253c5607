"""From flows that the model got wrong to the device that taught it, before anything is removed."""
