"""Runs llama.cpp's convert_hf_to_gguf.py on many models in one process, which saves importing torch for each.

The arguments are llama.cpp's source folder, and a JSON object of command lines. It prints a JSON object that has the
traceback of each one that failed. It needs a process of its own, since that source has its own, newer `gguf` package.
"""

import json
import sys
import traceback


def write_no_vocabulary(model):
    """The converter accepts only published tokenizers, which a tiny model has no room for."""
    model.gguf_writer.add_vocab_size(model.hparams["vocab_size"])


def main(source, commands):
    sys.path.insert(0, source)
    import convert_hf_to_gguf as converter

    published_class, failures = converter.get_model_class, {}

    def class_without_vocabulary(*arguments, **keywords):
        model_class = published_class(*arguments, **keywords)
        model_class.set_vocab = write_no_vocabulary
        return model_class

    converter.get_model_class = class_without_vocabulary
    for name, arguments in json.loads(commands).items():
        sys.argv[1:] = arguments
        try:
            converter.main()
        except (Exception, SystemExit):
            failures[name] = traceback.format_exc()
    print(json.dumps(failures))


if __name__ == "__main__":
    main(*sys.argv[1:])
