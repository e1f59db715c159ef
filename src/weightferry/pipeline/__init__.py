"""The stages of a conversion. A source passes each of them once, in this order:

    read        files to a state dict, and that to a model
    complete    adds what the format did not keep, from weightferry.json, --base or --tokenizer
    transform   makes the changes that the user asked for, such as merging an adapter
    fit         edits the model for the target, or says why it would be another model
    write       the model to a state dict, and that to a plan of files
    deliver     runs the plan, and has `verify` read the output back before it is put in place

No stage asks which format it has. It asks the format or the dialect what that can do.
"""
