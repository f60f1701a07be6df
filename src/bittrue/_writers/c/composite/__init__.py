"""Steps that call the functions of other operations many times: a recurrent layer, and layers that run by rows."""
