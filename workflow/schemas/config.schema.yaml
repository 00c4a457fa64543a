# Generated from scripts/tokenmill/config/model.py by `make schema`.
$schema: https://json-schema.org/draft/2020-12/schema
$ref: '#/$defs/Config'
$defs:
  Config:
    title: Config
    type: object
    properties:
      name:
        type: string
        pattern: ^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$
      tokenizer:
        $ref: '#/$defs/Tokenizer'
      sources:
        type: object
        additionalProperties:
          $ref: '#/$defs/Source'
        minProperties: 1
      download:
        $ref: '#/$defs/Download'
      shards:
        $ref: '#/$defs/Shards'
      check:
        $ref: '#/$defs/Check'
      sample:
        $ref: '#/$defs/Sample'
      order:
        anyOf:
        - $ref: '#/$defs/OrderSettings'
        - type: 'null'
        default: null
      trainers:
        type: object
        additionalProperties:
          $ref: '#/$defs/TrainerSettings'
        default: {}
      export:
        $ref: '#/$defs/Export'
      publish:
        anyOf:
        - $ref: '#/$defs/Publish'
        - type: 'null'
        default: null
      pathvars:
        type: object
        additionalProperties:
          type: string
        default: {}
    required:
    - name
    - tokenizer
    - sources
    additionalProperties: false
  Tokenizer:
    title: Tokenizer
    type: object
    properties:
      source:
        anyOf:
        - type: string
        - type: 'null'
        default: null
      train:
        anyOf:
        - $ref: '#/$defs/TrainTokenizer'
        - type: 'null'
        default: null
      pattern:
        anyOf:
        - type: string
        - type: 'null'
        default: null
      bos:
        type: boolean
        default: false
      eos:
        type: boolean
        default: true
      bos_token:
        anyOf:
        - type: string
        - type: 'null'
        default: null
      eos_token:
        anyOf:
        - type: string
        - type: 'null'
        default: null
      unit:
        enum:
        - document
        - sentence
        default: document
      language:
        type: string
        pattern: ^[a-z]{2,3}(-[A-Za-z]+)?$
        default: en
      engine:
        enum:
        - auto
        - reference
        default: auto
    required: []
    additionalProperties: false
  TrainTokenizer:
    title: TrainTokenizer
    type: object
    properties:
      vocab_size:
        type: integer
        minimum: 300
        default: 32000
      model_type:
        enum:
        - bpe
        - unigram
        default: bpe
      sources:
        type: array
        items:
          type: string
        default: []
      text_size:
        description: 'A number, with a unit if you like: 2B tokens, 256MiB.'
        type:
        - number
        - string
        minimum: 1
        default: 200000000
    required: []
    additionalProperties: false
  Source:
    title: Source
    type: object
    properties:
      files:
        anyOf:
        - type: array
          items:
            type: string
        - type: string
        default: []
      text_field:
        anyOf:
        - type: string
        - type: array
          items:
            type: string
          minItems: 1
        - type: 'null'
        default: null
      format:
        anyOf:
        - enum:
          - arrow
          - csv
          - json
          - parquet
          - text
          - tsv
          - wet
          - wikiextractor
        - type: 'null'
        default: null
      skip:
        type: array
        items:
          type: string
        default: []
      document:
        anyOf:
        - enum:
          - file
          - line
          - paragraph
        - type: 'null'
        default: null
      separator:
        anyOf:
        - type: string
          minLength: 1
        - type: 'null'
        default: null
      encoding:
        anyOf:
        - type: string
        - type: 'null'
        default: null
      quoted:
        anyOf:
        - type: boolean
        - type: 'null'
        default: null
      where:
        type: object
        additionalProperties:
          anyOf:
          - type: string
          - type: integer
          - type: number
          - type: boolean
          - type: array
            items:
              anyOf:
              - type: string
              - type: integer
              - type: number
              - type: boolean
        default: {}
      max_record_size:
        description: 'A number, with a unit if you like: 2B tokens, 256MiB.'
        type:
        - number
        - string
        minimum: 1
        default: 268435456
      tokenized:
        anyOf:
        - type: array
          items:
            type: string
        - type: string
        default: []
      preset:
        anyOf:
        - type: string
        - type: 'null'
        default: null
      hub:
        anyOf:
        - type: string
        - type: 'null'
        default: null
      url_list:
        anyOf:
        - type: string
        - type: 'null'
        default: null
      config:
        anyOf:
        - type: string
        - type: 'null'
        default: null
      split:
        anyOf:
        - type: string
        - type: 'null'
        default: null
      revision:
        anyOf:
        - type: string
        - type: 'null'
        default: null
      mirror:
        anyOf:
        - type: string
        - type: 'null'
        default: null
      root:
        anyOf:
        - type: string
        - type: 'null'
        default: null
      max_files:
        anyOf:
        - type: integer
          minimum: 1
        - enum:
          - auto
        - type: 'null'
        default: null
      max_bad_records:
        description: 'A number, with a unit if you like: 2B tokens, 256MiB.'
        type:
        - number
        - string
        minimum: 0
        default: 0
      weight:
        anyOf:
        - type: number
          minimum: 0
          exclusiveMaximum: 1.0e+30
        - type: 'null'
        default: null
      max_epochs:
        anyOf:
        - type: number
          minimum: 1
          exclusiveMaximum: 1000000000.0
        - type: 'null'
        default: null
      fields:
        anyOf:
        - type: array
          items:
            type: string
        - type: string
        default: []
      keep:
        type: object
        additionalProperties:
          $ref: '#/$defs/Condition'
        default: {}
      filters:
        anyOf:
        - type: array
          items:
            anyOf:
            - type: string
            - type: object
              additionalProperties:
                anyOf:
                - type: object
                  additionalProperties:
                    anyOf:
                    - type: number
                    - type: 'null'
                - type: 'null'
        - type: object
          additionalProperties:
            anyOf:
            - type: object
              additionalProperties:
                anyOf:
                - type: number
                - type: 'null'
            - type: 'null'
        - type: string
        default: []
      annotate:
        anyOf:
        - type: array
          items:
            type: string
        - type: string
        default: []
      dedup:
        type: boolean
        default: true
      license:
        anyOf:
        - type: string
        - type: 'null'
        default: null
      edit:
        anyOf:
        - type: array
          items:
            type: string
        - type: string
        default: []
      chat:
        anyOf:
        - type: boolean
        - $ref: '#/$defs/ChatSettings'
        default: false
      special_tokens:
        anyOf:
        - enum:
          - ids
          - text
        - type: 'null'
        default: null
      group_by:
        type: object
        additionalProperties:
          $ref: '#/$defs/Grouping'
        default: {}
      upsample:
        type: object
        additionalProperties:
          type: number
          minimum: 0
          exclusiveMaximum: 1.0e+30
        default: {}
    required: []
    additionalProperties: false
  Condition:
    title: Condition
    type: object
    properties:
      min:
        anyOf:
        - type: number
        - type: string
        - type: 'null'
        default: null
      max:
        anyOf:
        - type: number
        - type: string
        - type: 'null'
        default: null
      in:
        anyOf:
        - type: array
          items:
            anyOf:
            - type: string
            - type: integer
            - type: number
            - type: boolean
        - type: string
        - type: integer
        - type: number
        - type: boolean
        - type: 'null'
        default: null
      not_in:
        anyOf:
        - type: array
          items:
            anyOf:
            - type: string
            - type: integer
            - type: number
            - type: boolean
        - type: string
        - type: integer
        - type: number
        - type: boolean
        - type: 'null'
        default: null
    required: []
    additionalProperties: false
  ChatSettings:
    title: ChatSettings
    type: object
    properties:
      field:
        anyOf:
        - type: string
        - type: 'null'
        default: null
      template:
        anyOf:
        - type: string
        - type: 'null'
        default: null
      loss:
        enum:
        - all
        - assistant
        default: all
    required: []
    additionalProperties: false
  Grouping:
    title: Grouping
    type: object
    properties:
      edges:
        anyOf:
        - type: array
          items:
            type: number
          maxItems: 1000
          minItems: 1
        - type: 'null'
        default: null
      quantiles:
        anyOf:
        - type: integer
          minimum: 2
          maximum: 1000
        - type: 'null'
        default: null
    required: []
    additionalProperties: false
  Download:
    title: Download
    type: object
    properties:
      dir:
        type: string
        default: downloads
      parallel:
        description: 'A number, with a unit if you like: 2B tokens, 256MiB.'
        type:
        - number
        - string
        minimum: 1
        default: 4
      run_on:
        enum:
        - compute
        - login
        default: login
    required: []
    additionalProperties: false
  Shards:
    title: Shards
    type: object
    properties:
      size:
        description: 'A number, with a unit if you like: 2B tokens, 256MiB.'
        type:
        - number
        - string
        minimum: 1
        default: 2000000000
      dtype:
        enum:
        - int32
        - int64
        default: int32
      max_jobs:
        description: 'A number, with a unit if you like: 2B tokens, 256MiB.'
        type:
        - number
        - string
        minimum: 1
        default: 200
      job_size:
        description: 'A number, with a unit if you like: 2B tokens, 256MiB.'
        type:
        - number
        - string
        minimum: 1
        default: 300000000000
    required: []
    additionalProperties: false
  Check:
    title: Check
    type: object
    properties:
      chunk_size:
        description: 'A number, with a unit if you like: 2B tokens, 256MiB.'
        type:
        - number
        - string
        minimum: 1
        default: 4096
    required: []
    additionalProperties: false
  Sample:
    title: Sample
    type: object
    properties:
      seed:
        type: integer
        minimum: 0
        default: 42
      tokens:
        anyOf:
        - description: 'A number, with a unit if you like: 2B tokens, 256MiB.'
          type:
          - number
          - string
          minimum: 1
        - enum:
          - auto
        - type: 'null'
        default: null
      max_epochs:
        type: number
        minimum: 1
        exclusiveMaximum: 1000000000.0
        default: 1.0
      holdout:
        $ref: '#/$defs/Holdout'
      min_tokens:
        description: 'A number, with a unit if you like: 2B tokens, 256MiB.'
        type:
        - number
        - string
        minimum: 0
        default: 0
      max_tokens:
        anyOf:
        - description: 'A number, with a unit if you like: 2B tokens, 256MiB.'
          type:
          - number
          - string
          minimum: 1
        - type: 'null'
        default: null
      dedup:
        anyOf:
        - type: boolean
        - enum:
          - near
        - $ref: '#/$defs/NearDuplicates'
        default: false
      decontaminate:
        anyOf:
        - $ref: '#/$defs/Decontaminate'
        - type: 'null'
        default: null
      part_size:
        description: 'A number, with a unit if you like: 2B tokens, 256MiB.'
        type:
        - number
        - string
        minimum: 1
        default: 16000000000
      block:
        type: object
        additionalProperties:
          anyOf:
          - type: array
            items:
              type: string
          - type: string
        default: {}
    required: []
    additionalProperties: false
  Holdout:
    title: Holdout
    type: object
    properties:
      valid:
        anyOf:
        - type: number
          minimum: 0
          exclusiveMaximum: 1
        - $ref: '#/$defs/HeldTokens'
        default: 0.0
      test:
        anyOf:
        - type: number
          minimum: 0
          exclusiveMaximum: 1
        - $ref: '#/$defs/HeldTokens'
        default: 0.0
      retrieval:
        type: number
        minimum: 0
        exclusiveMaximum: 1
        default: 0.0
    required: []
    additionalProperties: false
  HeldTokens:
    title: HeldTokens
    type: object
    properties:
      tokens:
        description: 'A number, with a unit if you like: 2B tokens, 256MiB.'
        type:
        - number
        - string
        minimum: 1
    required:
    - tokens
    additionalProperties: false
  NearDuplicates:
    title: NearDuplicates
    type: object
    properties:
      similarity:
        type: number
        minimum: 0.5
        maximum: 1
        default: 0.8
    required: []
    additionalProperties: false
  Decontaminate:
    title: Decontaminate
    type: object
    properties:
      files:
        anyOf:
        - type: array
          items:
            type: string
        - type: string
        default: []
      text_field:
        anyOf:
        - type: string
        - type: array
          items:
            type: string
          minItems: 1
        - type: 'null'
        default: null
      format:
        anyOf:
        - enum:
          - arrow
          - csv
          - json
          - parquet
          - text
          - tsv
          - wet
          - wikiextractor
        - type: 'null'
        default: null
      skip:
        type: array
        items:
          type: string
        default: []
      document:
        anyOf:
        - enum:
          - file
          - line
          - paragraph
        - type: 'null'
        default: null
      separator:
        anyOf:
        - type: string
          minLength: 1
        - type: 'null'
        default: null
      encoding:
        anyOf:
        - type: string
        - type: 'null'
        default: null
      quoted:
        anyOf:
        - type: boolean
        - type: 'null'
        default: null
      where:
        type: object
        additionalProperties:
          anyOf:
          - type: string
          - type: integer
          - type: number
          - type: boolean
          - type: array
            items:
              anyOf:
              - type: string
              - type: integer
              - type: number
              - type: boolean
        default: {}
      max_record_size:
        description: 'A number, with a unit if you like: 2B tokens, 256MiB.'
        type:
        - number
        - string
        minimum: 1
        default: 268435456
      tokens:
        anyOf:
        - type: integer
          minimum: 2
          maximum: 1024
        - type: 'null'
        default: null
      words:
        anyOf:
        - type: integer
          minimum: 2
          maximum: 1024
        - type: 'null'
        default: null
      min_words:
        type: integer
        minimum: 1
        maximum: 1024
        default: 6
    required: []
    additionalProperties: false
  OrderSettings:
    title: OrderSettings
    type: object
    properties:
      phases:
        type: array
        items:
          $ref: '#/$defs/PhaseSettings'
        minItems: 1
      length:
        anyOf:
        - description: 'A number, with a unit if you like: 2B tokens, 256MiB.'
          type:
          - number
          - string
          minimum: 1
        - type: 'null'
        default: null
      packing:
        enum:
        - best-fit
        - concat
        default: concat
      drop:
        type: array
        items:
          $ref: '#/$defs/DroppedRange'
        default: []
      continue_from:
        anyOf:
        - $ref: '#/$defs/ContinueFrom'
        - type: 'null'
        default: null
    required:
    - phases
    additionalProperties: false
  PhaseSettings:
    title: PhaseSettings
    type: object
    properties:
      tokens:
        description: 'A number, with a unit if you like: 2B tokens, 256MiB.'
        type:
        - number
        - string
        minimum: 1
      name:
        anyOf:
        - type: string
          pattern: ^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$
        - type: 'null'
        default: null
      mix:
        anyOf:
        - type: object
          additionalProperties:
            type: number
            minimum: 0
            exclusiveMaximum: 1.0e+30
        - type: 'null'
        default: null
      length:
        anyOf:
        - description: 'A number, with a unit if you like: 2B tokens, 256MiB.'
          type:
          - number
          - string
          minimum: 1
        - type: 'null'
        default: null
      packing:
        anyOf:
        - enum:
          - best-fit
          - concat
        - type: 'null'
        default: null
    required:
    - tokens
    additionalProperties: false
  DroppedRange:
    title: DroppedRange
    type: object
    properties:
      samples:
        type: array
        items:
          description: 'A number, with a unit if you like: 2B tokens, 256MiB.'
          type:
          - number
          - string
          minimum: 0
        maxItems: 2
        minItems: 2
    required:
    - samples
    additionalProperties: false
  ContinueFrom:
    title: ContinueFrom
    type: object
    properties:
      bundle:
        type: string
      samples:
        description: 'A number, with a unit if you like: 2B tokens, 256MiB.'
        type:
        - number
        - string
        minimum: 0
    required:
    - bundle
    - samples
    additionalProperties: false
  TrainerSettings:
    title: TrainerSettings
    type: object
    properties:
      kind:
        enum:
        - megatron-core
        - megatron-core-bert
        - megatron-core-t5
        - megatron-deepspeed
        - megatron-deepspeed-bert
        - megatron-bert-2021
        - megatron-bridge
        - cepe
        type: string
      version:
        anyOf:
        - type: string
        - type: 'null'
        default: null
      args:
        anyOf:
        - type: string
        - type: array
          items:
            anyOf:
            - type: string
            - type: integer
            - type: number
            - type: boolean
        default: ''
      description:
        anyOf:
        - type: string
        - type: object
        - type: 'null'
        default: null
      tokenizer_object:
        anyOf:
        - type: string
        - type: object
        - type: 'null'
        default: null
      mode:
        enum:
        - ab
        - concat
        default: concat
      previous:
        description: 'A number, with a unit if you like: 2B tokens, 256MiB.'
        type:
        - number
        - string
        minimum: 1
        default: 4096
      decoder:
        description: 'A number, with a unit if you like: 2B tokens, 256MiB.'
        type:
        - number
        - string
        minimum: 1
        default: 4096
      passage:
        description: 'A number, with a unit if you like: 2B tokens, 256MiB.'
        type:
        - number
        - string
        minimum: 1
        default: 512
      counts:
        $ref: '#/$defs/WindowCounts'
    required:
    - kind
    additionalProperties: false
  WindowCounts:
    title: WindowCounts
    type: object
    properties:
      train:
        description: 'A number, with a unit if you like: 2B tokens, 256MiB.'
        type:
        - number
        - string
        minimum: 0
        default: 0
      test:
        description: 'A number, with a unit if you like: 2B tokens, 256MiB.'
        type:
        - number
        - string
        minimum: 0
        default: 0
      retrieval:
        description: 'A number, with a unit if you like: 2B tokens, 256MiB.'
        type:
        - number
        - string
        minimum: 0
        default: 0
    required: []
    additionalProperties: false
  Export:
    title: Export
    type: object
    properties:
      mds:
        anyOf:
        - $ref: '#/$defs/PackedMds'
        - type: 'null'
        default: null
      flat:
        type: boolean
        default: false
      parquet:
        type: boolean
        default: false
      nanotron:
        type: boolean
        default: false
      text:
        type: boolean
        default: false
    required: []
    additionalProperties: false
  PackedMds:
    title: PackedMds
    type: object
    properties:
      length:
        anyOf:
        - description: 'A number, with a unit if you like: 2B tokens, 256MiB.'
          type:
          - number
          - string
          minimum: 1
        - type: 'null'
        default: null
    required: []
    additionalProperties: false
  Publish:
    title: Publish
    type: object
    properties:
      scratch:
        type: string
      nodes:
        anyOf:
        - type: string
        - type: array
          items:
            type: string
        - type: 'null'
        default: null
      partition:
        anyOf:
        - type: string
          pattern: ^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$
        - type: 'null'
        default: null
      data:
        enum:
        - copy
        - shared
        default: copy
      max_size:
        anyOf:
        - description: 'A number, with a unit if you like: 2B tokens, 256MiB.'
          type:
          - number
          - string
          minimum: 1
        - type: 'null'
        default: null
      parallel:
        description: 'A number, with a unit if you like: 2B tokens, 256MiB.'
        type:
        - number
        - string
        minimum: 1
        default: 8
      wait_minutes:
        type: number
        exclusiveMinimum: 0
        exclusiveMaximum: 1.0e+30
        default: 30.0
      gres:
        anyOf:
        - type: string
          pattern: ^\w+(:[\w.-]+)?:\d+$
        - type: 'null'
        default: null
      account:
        anyOf:
        - type: string
          pattern: ^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$
        - type: 'null'
        default: null
      qos:
        anyOf:
        - type: string
          pattern: ^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$
        - type: 'null'
        default: null
      constraint:
        anyOf:
        - type: string
          pattern: ^[\w.,&|*()\[\]-]+$
        - type: 'null'
        default: null
    required:
    - scratch
    additionalProperties: false
